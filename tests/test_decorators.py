"""Every kind of function, and the context that its caller is left with."""

import asyncio
import functools
import gc
import inspect
import typing
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace.sampling import Decision, StaticSampler

import roundtrace


def one_round():
    with roundtrace.current_run().round(provider="acme", model="m1") as round_:
        round_.finish(usage=roundtrace.Usage(10, 2))


def outcomes(captured):
    return [run.attributes["roundtrace.run.outcome"] for run in captured.runs]


def plain(query: str, limit: int = 3) -> list[str]:
    """Looks things up."""


async def coroutine(query: str, limit: int = 3) -> list[str]:
    """Looks things up."""


def generator(query: str, limit: int = 3) -> typing.Iterator[str]:
    """Looks things up."""
    yield query


async def async_generator(query: str, limit: int = 3) -> typing.AsyncIterator[str]:
    """Looks things up."""
    yield query


@pytest.mark.parametrize("decorate", [roundtrace.agent, roundtrace.tool, roundtrace.tool(name="x")])
@pytest.mark.parametrize("function", [plain, coroutine, generator, async_generator])
def test_a_framework_sees_the_same_function(decorate, function):
    for look in (
        inspect.signature,
        inspect.getdoc,
        typing.get_type_hints,
        inspect.iscoroutinefunction,
        inspect.isgeneratorfunction,
        inspect.isasyncgenfunction,
        lambda f: (f.__name__, f.__qualname__, f.__module__),
    ):
        assert look(decorate(function)) == look(function)


def test_methods_of_every_kind(captured):
    class Agents:
        @roundtrace.agent
        def bound(self):
            return self

        @roundtrace.agent
        @classmethod
        def on_class(cls):
            return cls

        @roundtrace.agent(name="still")
        @staticmethod
        def static():
            return 1

    agents = Agents()
    assert (agents.bound(), agents.on_class(), agents.static()) == (agents, Agents, 1)
    assert [run.name for run in captured.runs] == [
        f"invoke_agent {n}" for n in ("bound", "on_class", "still")
    ]


def test_a_generator_takes_send_and_throw_and_returns_its_value(captured):
    @roundtrace.agent
    def echo():
        one_round()
        try:
            yield (yield "first")
        except KeyError:
            yield "caught"
        return "result"

    steps = echo()
    assert (next(steps), steps.send("sent"), steps.throw(KeyError())) == ("first", "sent", "caught")
    assert not captured.runs
    with pytest.raises(StopIteration, match="result"):
        next(steps)
    assert outcomes(captured) == ["completed"]
    assert captured.rounds[0].parent_id == captured.runs[0].span_id


def test_an_async_generator_takes_asend_and_athrow(captured):
    @roundtrace.agent
    async def echo():
        try:
            yield (yield "first")
        except KeyError:
            yield "caught"

    async def main():
        steps = echo()
        seen = [await anext(steps), await steps.asend("sent"), await steps.athrow(KeyError())]
        return seen + [item async for item in steps]

    assert asyncio.run(main()) == ["first", "sent", "caught"]
    assert outcomes(captured) == ["completed"]


def test_an_async_generator_that_raises_before_its_first_item(captured):
    error = ValueError("early")

    @roundtrace.agent
    async def broken():
        raise error
        yield

    async def main():
        await anext(broken())

    with pytest.raises(ValueError, match="early") as raised:
        asyncio.run(main())
    assert raised.value is error
    assert outcomes(captured) == ["error"]


def test_a_generator_keeps_its_context_to_itself(captured):
    tracer = captured.tracer_provider.get_tracer("app")

    @roundtrace.agent
    def steps():
        with tracer.start_as_current_span("inner"):
            yield 1
            one_round()
            yield 2

    with tracer.start_as_current_span("caller") as caller:
        for step in steps():
            assert trace.get_current_span() is caller
            assert roundtrace.current_run() is None
            if step == 2:
                break
        assert trace.get_current_span() is caller
    by_name = {span.name: span for span in captured.spans}
    assert by_name["chat m1"].parent_id == by_name["inner"].span_id
    assert by_name["invoke_agent steps"].parent_id == by_name["caller"].span_id
    assert outcomes(captured) == ["cancelled"]
    assert not captured.runs[0].failed


@pytest.mark.parametrize("closer", ["another task", "the loop's shutdown"])
def test_an_async_generator_closed_from_elsewhere(closer, captured, caplog):
    cleaned, kept = [], []

    @roundtrace.agent
    async def steps():
        try:
            yield 1
        finally:
            await asyncio.sleep(0)
            cleaned.append(roundtrace.current_run().name)

    async def main():
        kept.append(steps())
        await anext(kept[0])
        assert roundtrace.current_run() is None
        if closer == "another task":
            await asyncio.ensure_future(kept[0].aclose())

    asyncio.run(main())
    assert cleaned == ["steps"]
    assert outcomes(captured) == ["cancelled"]
    assert not caplog.records


def test_a_run_block_in_a_generator_that_another_task_closes(captured):
    async def steps():
        async with roundtrace.run("block"):
            yield 1

    async def main():
        generator = steps()
        await anext(generator)
        await asyncio.ensure_future(generator.aclose())
        return roundtrace.current_run()

    assert asyncio.run(main()) is None
    assert outcomes(captured) == ["cancelled"]


def test_an_async_function_under_a_plain_decorator(captured):
    def logged(function):
        return functools.wraps(function)(lambda: function())  # noqa: PLW0108

    @roundtrace.agent
    @logged
    async def work():
        await asyncio.sleep(0)
        one_round()
        return 7

    assert asyncio.run(work()) == 7
    assert captured.runs[0].attributes["roundtrace.run.rounds"] == 1


def test_a_returned_generator_is_part_of_the_run_even_if_dropped(captured):
    @roundtrace.agent
    def lazily():
        return (one_round() for _ in range(2))

    assert len(list(lazily())) == 2
    lazily()
    gc.collect()
    assert [run.attributes["roundtrace.run.rounds"] for run in captured.runs] == [2, 0]


def test_a_nested_run_is_a_child_with_its_own_totals(captured):
    inner = roundtrace.agent(lambda: one_round() or one_round(), name="inner")
    with roundtrace.run("outer") as outer:
        one_round()
        inner()
        assert roundtrace.current_run() is outer
    parent, child = captured.runs
    assert child.parent_id == parent.span_id
    assert [run.attributes["roundtrace.run.input_tokens"] for run in captured.runs] == [10, 20]
    assert [r.attributes["roundtrace.round.index"] for r in captured.rounds] == [0, 0, 1]


def test_work_handed_to_tasks_and_threads_belongs_to_the_run(captured):
    own = ContextVar("own", default="unset")

    async def in_task():
        one_round()

    @roundtrace.agent
    async def fan_out(pool):
        own.set("set")
        await asyncio.create_task(in_task())
        await asyncio.to_thread(one_round)
        await asyncio.get_running_loop().run_in_executor(pool, one_round)
        list(pool.map(lambda _: one_round(), range(2)))
        assert pool.submit(own.get).result() == "unset"  # the program's own variables stay put

    with ThreadPoolExecutor(1) as pool:
        asyncio.run(fan_out(pool))
        assert pool.submit(roundtrace.current_run).result() is None
        assert pool.submit(trace.get_current_span).result() is trace.INVALID_SPAN
    assert [r.parent_id for r in captured.rounds] == [captured.runs[0].span_id] * 5


def test_a_run_that_fails_before_its_first_round(captured):
    with pytest.raises(KeyError), roundtrace.run("early") as run:
        raise KeyError("secret")
    assert not run.has_recorded_round
    assert run.usage == roundtrace.Usage()
    assert run.cost is None
    (span,) = captured.spans
    assert (span.failed, span.attributes["error.type"]) == (True, "KeyError")
    assert "roundtrace.run.input_tokens" not in span.attributes


def test_a_broken_sampler_does_not_reach_the_caller(faults):
    class Broken(StaticSampler):
        def should_sample(self, *args, **kwargs):
            raise RuntimeError("the sampler's own fault")

    with (
        roundtrace.testing.capture(sampler=Broken(Decision.DROP)) as captured,
        roundtrace.run("sturdy") as run,
    ):
        one_round()
        assert roundtrace.tool(lambda: 5)() == 5
    assert run.usage.input_tokens == 10
    assert captured.total("roundtrace.rounds") == 1
    assert len(faults.take()) == 3


def test_a_generator_that_has_begun_is_returned_as_it_is(captured):
    async def steps():
        yield 1
        yield 2

    async def main():
        begun = steps()
        await anext(begun)
        assert roundtrace.agent(lambda: begun)() is begun
        await begun.aclose()

    asyncio.run(main())
    assert outcomes(captured) == ["completed"]


def test_a_name_that_otlp_cannot_encode_is_mended(captured):
    with roundtrace.run("half \udc80"):
        pass
    assert captured.runs[0].name == "invoke_agent half ?"
