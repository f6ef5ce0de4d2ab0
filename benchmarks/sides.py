"""Each instrumentation, set up to record the same spans: the run, its rounds and its tool calls."""

import json
import os
import re
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ALWAYS_ON

RUN_COUNTS = [
    "rounds",
    "input_tokens",
    "output_tokens",
    "model_refusals",
    "tool_refusals",
    "repeat_notices",
]
EMAIL = re.compile(r"@[\w.-]+")
ARGUMENTS, RESULT = "gen_ai.tool.call.arguments", "gen_ai.tool.call.result"


class Side:
    """By itself: hand-made run and tool spans like ours, which the peers lack."""

    def __init__(self, workload, processor, reader):
        self.workload = workload
        self.set_providers(processor, reader)
        self.tracer = trace.get_tracer("benchmark")

    def set_providers(self, processor, reader):
        provider = TracerProvider(ALWAYS_ON if self.workload.sampled else ALWAYS_OFF)
        provider.add_span_processor(processor)
        trace.set_tracer_provider(provider)
        metrics.set_meter_provider(MeterProvider([reader]))

    def patch_the_sdk(self):
        pass

    def run(self):
        attributes = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": "benchmark",
            "roundtrace.run.outcome": "completed",
            "roundtrace.run.cost_usd": 0.01,
            **{f"roundtrace.run.{name}": 1 for name in RUN_COUNTS},
        }
        return self.tracer.start_as_current_span("invoke_agent benchmark", attributes=attributes)

    def tool(self, function):
        def traced(query):
            attributes = {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": "search",
                "gen_ai.tool.type": "function",
                "gen_ai.tool.call.id": "call_0_0",
                "gen_ai.agent.name": "benchmark",
                "roundtrace.tool.inferred": False,
                "roundtrace.tool.outcome": "ok",
                "roundtrace.tool.repeat_count": 1,
            }
            with self.tracer.start_as_current_span(
                "execute_tool search", attributes=attributes
            ) as span:
                result = function(query)
                if self.workload.content:
                    span.set_attributes(self.tool_content(query, result))
                return result

        return traced

    def tool_content(self, query, result):
        return {ARGUMENTS: json.dumps({"query": query}), RESULT: result}

    def ask(self, function):
        return function


class Floor(Side):
    """The same spans and a few histogram points, with no logic.

    With content, each round has its two new messages and its reply, as constant JSON text.
    """

    def round_content(self):
        call = {"type": "tool_call", "id": "call_0_0", "name": "search"}
        parts = [{"type": "text", "content": "word" * 5}, {**call, "arguments": {"query": "topic"}}]
        said = {"role": "assistant", "parts": parts}
        result = {"type": "tool_call_response", "id": "call_0_0", "response": self.workload.result}
        return {
            "gen_ai.input.messages": json.dumps([said, {"role": "tool", "parts": [result]}]),
            "gen_ai.output.messages": json.dumps([said]),
        }

    def ask(self, function):
        meter = metrics.get_meter("benchmark")
        histograms = [meter.create_histogram(name) for name in ("duration", "input", "output")]
        labels = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "openai",
            "gen_ai.request.model": "gpt-4o",
            "server.address": "api.openai.com",
            "server.port": 443,
        }
        reply = {
            "gen_ai.response.id": "reply_0",
            "gen_ai.response.model": "gpt-4o",
            "gen_ai.response.finish_reasons": ["tool_calls"],
            "gen_ai.usage.input_tokens": 100,
            "gen_ai.usage.output_tokens": 20,
            **(self.round_content() if self.workload.content else {}),
        }

        async def traced(history, tools):
            with self.tracer.start_as_current_span("chat gpt-4o", attributes=labels) as span:
                result = await function(history, tools)
                span.set_attributes(reply)
                for histogram in histograms:
                    histogram.record(1, labels)
                return result

        return traced


class Roundtrace(Side):
    def patch_the_sdk(self):
        import roundtrace

        self._roundtrace = roundtrace
        roundtrace._hooks.install()
        guards = {"max_tool_rounds": self.workload.rounds - 1, "repeats": roundtrace.RepeatGuard()}
        self._guards = guards if self.workload.guards else {}

    def run(self):
        if self.workload.outside_a_run:
            return nullcontext()
        if self.workload.budgets:
            return self._nested()
        redact = {"redact": partial(EMAIL.sub, "[email]")} if self.workload.redact else {}
        return self._roundtrace.run(
            "benchmark", capture_content=self.workload.content, **self._guards, **redact
        )

    @contextmanager
    def _nested(self):
        budget = self._roundtrace.Budget(cost=100, tokens=10**8, seconds=3600, rounds=10_000)
        with ExitStack() as runs:
            for _ in range(self.workload.budgets):
                runs.enter_context(self._roundtrace.run("benchmark", budget=budget))
            yield

    def tool(self, function):
        return (
            self._roundtrace.tool(function, name="search")
            if self.workload.decorated_tools
            else function
        )


class WithoutMetrics(Roundtrace):
    """This side and the next show where our time goes, by taking the OpenTelemetry SDK away."""

    def set_providers(self, processor, reader):
        provider = TracerProvider()
        provider.add_span_processor(processor)
        trace.set_tracer_provider(provider)
        metrics.set_meter_provider(metrics.NoOpMeterProvider())


class OnlyLogic(Roundtrace):
    def set_providers(self, processor, reader):
        trace.set_tracer_provider(trace.NoOpTracerProvider())
        metrics.set_meter_provider(metrics.NoOpMeterProvider())


class _Instrumentor(Side):
    def patch_the_sdk(self):
        instrumentor, settings = self.instrumentor(self.workload.api == "chat")
        instrumentor.instrument(**settings)


class Official(_Instrumentor):
    def instrumentor(self, for_openai):
        from opentelemetry.instrumentation.genai import anthropic, openai

        mode = "SPAN_ONLY" if self.workload.content else "NO_CONTENT"
        os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = mode
        return (openai.OpenAIInstrumentor if for_openai else anthropic.AnthropicInstrumentor)(), {}


class OpenLLMetry(_Instrumentor):
    def instrumentor(self, for_openai):
        from opentelemetry.instrumentation import anthropic, openai

        os.environ["TRACELOOP_TRACE_CONTENT"] = str(self.workload.content).lower()
        return (openai.OpenAIInstrumentor if for_openai else anthropic.AnthropicInstrumentor)(), {}


class OpenInference(_Instrumentor):
    def instrumentor(self, for_openai):
        from openinference.instrumentation import TraceConfig, anthropic, openai

        hidden = not self.workload.content
        settings = {"config": TraceConfig(hide_inputs=hidden, hide_outputs=hidden)}
        return (
            openai.OpenAIInstrumentor if for_openai else anthropic.AnthropicInstrumentor
        )(), settings


class Logfire(Side):
    def set_providers(self, processor, reader):
        import logfire

        logfire.configure(
            send_to_logfire=False,
            console=False,
            additional_span_processors=[processor],
            metrics=logfire.MetricsOptions(additional_readers=[reader]),
        )

    def patch_the_sdk(self):
        import logfire

        instrument = (
            logfire.instrument_openai
            if self.workload.api == "chat"
            else logfire.instrument_anthropic
        )
        instrument()


SIDES = {
    "floor": Floor,
    "roundtrace": Roundtrace,
    "without metrics": WithoutMetrics,
    "only logic": OnlyLogic,
    "official": Official,
    "OpenLLMetry": OpenLLMetry,
    "OpenInference": OpenInference,
    "Logfire": Logfire,
}
