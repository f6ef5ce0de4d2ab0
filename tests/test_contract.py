"""Format x call style x ending: the caller sees what it sees untraced, and one round span ends."""

import asyncio
import gc
import signal
import threading
from dataclasses import replace

import pytest
from support.styles import STYLES, use
from support.wire import Turn

import roundtrace

OUTCOMES = {"success": "answer", "error": "error", "cut": "error", "cancel": "cancelled"}
EARLY_ENDINGS = ("break", "close", "drop", "never read")
CELLS = [
    (name, ending)
    for name, style in STYLES.items()
    for ending in (*OUTCOMES, *(EARLY_ENDINGS if style.streams else ["never read"] * style.manager))
]


class Interrupt(BaseException):
    """What Ctrl-C is to a blocking call."""


@pytest.fixture(autouse=True)
def interruptible():
    def interrupt(*_):
        raise Interrupt

    earlier = signal.signal(signal.SIGUSR1, interrupt)
    yield
    signal.signal(signal.SIGUSR1, earlier)


def observe(style, ending, is_async, model, clients, decorate):
    """Everything that the caller and the provider can see of one call."""
    model.reset()
    client, seen = clients.get(style.client, is_async), []
    main = threading.main_thread().ident

    async def call():
        task, loop = asyncio.current_task(), asyncio.get_running_loop()

        def cancel():
            if is_async:
                loop.call_soon_threadsafe(task.cancel)
            else:
                signal.pthread_kill(main, signal.SIGUSR1)

        hang = (lambda: None) if style.streams else lambda: threading.Timer(0.02, cancel).start()
        model.plays(
            Turn(
                "A reply that is long enough to come in many pieces.",
                status=500 if ending == "error" else 200,
                cut=ending == "cut",
                hang=hang if ending == "cancel" else None,
            )
        )
        try:
            await decorate(use)(style, client, ending, is_async, seen, cancel)
        except BaseException as error:
            seen.append((type(error), str(error).partition("0x")[0]))

    async def call_and_tidy():
        await asyncio.create_task(call())
        for _ in range(10):  # the loop closes dropped async generators, one level a step
            await asyncio.sleep(0)

    if ending == "cancel":
        gc.disable()  # Python swallows an interrupt that lands in one of the collector's callbacks.
    try:
        clients.run(call_and_tidy())
    finally:
        gc.enable()
    return seen, [request.raw for request in model.requests]


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize(("name", "ending"), CELLS)
def test_the_caller_sees_no_difference(name, ending, is_async, model, clients, captured, caplog):
    style = STYLES[name]
    untraced = observe(style, ending, is_async, model, clients, lambda function: function)
    assert not captured.spans
    traced = observe(style, ending, is_async, model, clients, roundtrace.agent)
    assert traced == untraced
    failure = untraced[0][-1]
    raised = isinstance(failure, tuple) and issubclass(failure[0], BaseException)
    assert raised == (ending in ("error", "cut", "cancel")), failure

    if "raw-stream" in name or "gemini" in name:  # there a dropped reply sits in a cycle
        gc.collect()
        clients.run(asyncio.sleep(0.01))
    (run,) = captured.runs
    if ending == "never read" and style.sends_on_read:
        assert not captured.rounds
        assert not model.requests
        return
    (round_,) = captured.rounds
    assert round_.parent_id == run.span_id
    assert round_.end_ns <= run.end_ns
    assert round_.attributes["roundtrace.round.outcome"] == OUTCOMES.get(ending, "cancelled")
    assert round_.failed == run.failed == (ending in ("error", "cut"))
    assert captured.total("roundtrace.rounds") == 1
    if ending == "success":
        assert round_.attributes["gen_ai.usage.input_tokens"] == 100
        assert round_.attributes["gen_ai.usage.output_tokens"] == 20
        assert ("gen_ai.response.time_to_first_chunk" in round_.attributes) == style.streams
    assert not [record for record in caplog.records if "already running" in record.getMessage()]


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize(
    "name", [name for name, style in STYLES.items() if style.manager or style.streams]
)
def test_what_an_agent_returns_unread_is_still_its_round(name, is_async, model, clients, captured):
    style, seen = STYLES[name], ([], [])
    for decorate, noted in zip((lambda call: call, roundtrace.agent), seen, strict=True):
        model.reset()
        returning = replace(style, call=decorate(style.call))
        clients.run(
            use(returning, clients.get(style.client, is_async), "success", is_async, noted, None)
        )
    assert seen[0] == seen[1]
    (run,) = captured.runs
    assert (
        run.attributes["roundtrace.run.outcome"],
        run.attributes["roundtrace.run.output_tokens"],
    ) == ("completed", 20)
