"""A run's settings end with the run, and `defaults()` reaches the work made inside it."""

import asyncio
import contextvars
import copy
import functools
import gc
import inspect
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from support.examples import provider_environment
from support.loops import make_loop
from support.receiver import run_program
from support.wire import Turn, calling

import roundtrace

FIRST = {"capture_content": True, "conversation_id": "first", "max_tool_rounds": 1}
CONVERSATION = "gen_ai.conversation.id"


def obedient(request):
    return calling() if request.tools_allowed and len(request.history) < 5 else Turn()


def conversations(captured):
    return [run.attributes.get(CONVERSATION) for run in captured.runs]


@pytest.mark.parametrize("given_to", ["run", "defaults"])
@pytest.mark.parametrize("job", ["bare", "nested runs"])
@pytest.mark.parametrize("stream_open", [False, True])
def test_a_worker_that_outlives_its_run(stream_open, job, given_to, model, clients, captured):
    async def work():
        await go.wait()
        search = roundtrace.tool(lambda: "LATER", name="search")
        history = [loop.user("LATER")]
        if job == "bare":
            return await loop.run(lambda *_: search(), history)
        with roundtrace.run("outer"), roundtrace.run("inner"):
            return await loop.run(lambda *_: search(), history)

    async def main():
        settings = {**FIRST, "on_round_ended": heard.append}
        with (
            roundtrace.defaults(**settings if given_to == "defaults" else {}),
            roundtrace.run("first", **settings if given_to == "run" else {}) as run,
        ):
            worker = asyncio.create_task(work())
            stream = stream_open and loop.client.chat.completions.create(
                model="gpt-4o", messages=[loop.user("OWN")], stream=True
            )
        go.set()
        await worker
        list(stream or ())
        return run

    go, heard, loop = asyncio.Event(), [], make_loop(clients, "chat")
    model.plays(obedient)
    run = clients.run(main())
    first = captured.runs[0]
    late = [span for span in captured.rounds if CONVERSATION not in span.attributes]
    assert [request.tools_allowed for request in model.requests[stream_open:]] == [True] * 3
    assert [span.trace_id for span in late] == [first.trace_id] * 3
    assert captured.total("roundtrace.rounds") == 3 + stream_open
    assert "LATER" not in str(captured.spans)
    assert ("OWN" in str(captured.spans)) == stream_open
    assert (len(heard), first.attributes["roundtrace.run.rounds"]) == (stream_open, stream_open)
    assert run.has_recorded_round == stream_open


def test_late_work_keeps_open_defaults_its_own_and_a_ban_on_content(captured, monkeypatch):
    def job():
        with roundtrace.run("late") as run, run.round(provider="acme", input="PRIVATE"):
            pass

    def hand_on():
        with roundtrace.defaults(conversation_id="the worker's own"):
            return contextvars.copy_context()

    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT", "SPAN_ONLY")
    with roundtrace.defaults(conversation_id="program"):
        request = roundtrace.defaults(conversation_id="request", capture_content=False)
        with request, roundtrace.run("first"):
            worker = contextvars.copy_context()
        worker.run(job)
        worker.run(hand_on).run(job)
    assert conversations(captured) == ["request", "program", "the worker's own"]
    assert "PRIVATE" not in str(captured.spans)


def test_a_pools_thread_that_inherits_context_does_not_stay_in_the_run(captured, monkeypatch):
    def start(thread):  # as on free-threaded Python
        thread.run = functools.partial(contextvars.copy_context().run, thread.run)
        original(thread)

    original = threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", start)
    outside = contextvars.copy_context()
    with ThreadPoolExecutor(1) as pool, roundtrace.run("first", **FIRST) as run:
        assert pool.submit(roundtrace.current_run).result() is run
        assert outside.run(pool.submit, roundtrace.current_run).result() is None


FORKED = """
    import multiprocessing, openai, roundtrace
    from concurrent.futures import ProcessPoolExecutor

    def ask(text):
        create, messages = openai.OpenAI().chat.completions.create, []
        messages.append({"role": "user", "content": text})
        tools = [{"type": "function", "function": {"name": "search"}}]
        for _ in range(2):
            message = create(model="gpt-4o", messages=messages, tools=tools).choices[0].message
            if message.tool_calls:
                result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": ""}
                messages += [message, result]
        return bool(message.tool_calls)

    @roundtrace.agent
    def agent(text):
        return ask(text)

    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
"""


@pytest.mark.parametrize(
    ("rest", "printed"),
    [
        (
            f"""
        with roundtrace.run("first", **{FIRST}):
            pool.submit(int).result()
            print(pool.submit(ask, "LATER").result())  # It cannot know whose work this is.
            """,
            "True\n",
        ),
        (
            f"""
        with roundtrace.defaults(**{FIRST}):
            print(pool.submit(agent, "OWN").result())
        print(pool.submit(agent, "LATER").result())
            """,
            "False\nTrue\n",
        ),
    ],
    ids=["run", "defaults"],
)
def test_a_forked_pool(rest, printed, model, receiver):
    model.plays(obedient)
    done = run_program(FORKED + rest, env=receiver.env | provider_environment(model.url))
    assert done.stdout == printed
    assert "LATER" not in str(receiver.spans)
    rounds = [span for span in receiver.spans if span.name == "chat gpt-4o"]
    assert [CONVERSATION in str(span) for span in rounds] == [True, True] * ("OWN" in rest) + [
        False,
        False,
    ]


def test_defaults_reach_pool_work_before_the_first_run():
    source = """
        import roundtrace
        from concurrent.futures import ThreadPoolExecutor
        with roundtrace.testing.capture() as captured, roundtrace.defaults(conversation_id="c"):
            ThreadPoolExecutor(1).submit(roundtrace.agent(lambda: 1)).result()
        print(captured.runs[0].attributes["gen_ai.conversation.id"])
    """
    assert run_program(source).stdout == "c\n"


def nested():
    roundtrace.agent(lambda: None)()


@roundtrace.agent
def generator():
    yield nested()


@roundtrace.agent
async def async_generator():
    yield nested()


@roundtrace.agent
async def coroutine():
    nested()


class Agents:
    @roundtrace.agent
    def method(self):
        yield nested()


async def finish(work):
    if inspect.isasyncgen(work):
        return [item async for item in work]
    return await work if inspect.iscoroutine(work) else list(work)


@pytest.mark.parametrize("function", [generator, async_generator, coroutine, Agents().method])
def test_defaults_reach_what_is_made_inside_and_run_later(function, captured):
    with roundtrace.defaults(conversation_id="made"):
        inside = function()
    outside = function()
    with roundtrace.defaults(conversation_id="read"):
        asyncio.run(finish(inside))
        asyncio.run(finish(outside))
    assert conversations(captured) == ["made", "made", "read", "read"]


@pytest.mark.parametrize("function", [generator, async_generator, coroutine])
def test_such_an_agent_still_behaves_as_a_function(function, monkeypatch):
    assert inspect.isfunction(function)
    assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function
    monkeypatch.setattr(function, "marked", True, raising=False)
    assert functools.wraps(function)(lambda: None).marked


def test_defaults_inside_a_generator_do_not_reach_its_reader(captured):
    @roundtrace.agent
    def steps():
        with roundtrace.defaults(conversation_id="inside"):
            yield
            nested()

    for _ in steps():
        nested()
    assert conversations(captured) == [None, None, "inside"]


@pytest.mark.parametrize("related", [True, False])
def test_a_ban_on_content_where_a_generator_is_read_holds(related, captured):
    @roundtrace.agent
    def steps():
        with roundtrace.current_run().round(provider="acme", input="PRIVATE"):
            yield

    with ExitStack() as outer:
        outer.enter_context(roundtrace.defaults(capture_content=True, conversation_id="app"))
        made = steps()
        if not related:
            outer.close()
        with roundtrace.defaults(capture_content=False, conversation_id="patient"):
            list(made)
    assert conversations(captured) == ["patient" if related else "app"]
    assert "PRIVATE" not in str(captured.spans)


@pytest.mark.parametrize("had_run", [True, False])
def test_a_task_that_outlives_a_block_outside_any_run(had_run, captured):
    def job():
        with roundtrace.run("job") as run, run.round(provider="acme", input="LATER") as round_:
            round_.finish(tool_calls=[roundtrace.ToolCall("search")])
            return run.tools_allowed

    with ThreadPoolExecutor(1) as pool, roundtrace.defaults(conversation_id="program"):
        go = threading.Event()
        with roundtrace.defaults(**FIRST):
            worker = contextvars.copy_context()
            handed_over = pool.submit(lambda: (go.wait(), nested()))
            if had_run:
                nested()
        assert not worker.run(job)
        go.set(), handed_over.result()
    assert conversations(captured)[-2:] == ["program" if had_run else "first", "first"]
    assert ("LATER" in str(captured.spans)) != had_run


def test_a_daemon_keeps_the_block_that_its_parent_left():
    source = """
        import os, sys, roundtrace
        reader, writer = os.pipe()
        with roundtrace.testing.capture() as captured, roundtrace.defaults(conversation_id="job"):
            if os.fork():
                sys.exit()
            os.close(writer), os.read(reader, 1)
            roundtrace.agent(lambda: 1)()
        print(captured.runs[0].attributes["gen_ai.conversation.id"])
    """
    assert run_program(source).stdout == "job\n"


def test_a_job_that_schedules_its_next_turn_keeps_no_earlier_turns(captured):
    def turn():
        def listener(_):
            pass

        with roundtrace.defaults(on_round_ended=listener), roundtrace.run("job") as run:
            alive.extend([weakref.ref(run), weakref.ref(listener)])
            return contextvars.copy_context()

    alive, context = [], contextvars.copy_context()
    for _ in range(20):
        context = context.run(turn)
    gc.collect()
    assert sum(reference() is not None for reference in alive) <= 4
