"""The names of attributes, events and metrics: GenAI conventions v0.1.0, and our own.

The `gen_ai.request.*` parameters are named in `_formats`, beside the keys that they come from.
"""

from dataclasses import dataclass

SCOPE = "roundtrace"
SCHEMA_URL = "https://opentelemetry.io/schemas/semconv-genai-dev/0.1.0-dev"

OPERATION = "gen_ai.operation.name"
PROVIDER = "gen_ai.provider.name"
AGENT = "gen_ai.agent.name"
CONVERSATION = "gen_ai.conversation.id"
REQUEST_MODEL = "gen_ai.request.model"
STREAM = "gen_ai.request.stream"
RESPONSE_MODEL = "gen_ai.response.model"
RESPONSE_ID = "gen_ai.response.id"
FINISH_REASONS = "gen_ai.response.finish_reasons"
TIME_TO_FIRST_CHUNK = "gen_ai.response.time_to_first_chunk"
SERVER_ADDRESS = "server.address"
SERVER_PORT = "server.port"
ERROR_TYPE = "error.type"

USAGE_PREFIX = "gen_ai.usage."
INPUT_TOKENS = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS = "gen_ai.usage.output_tokens"
CACHE_READ_TOKENS = "gen_ai.usage.cache_read.input_tokens"
CACHE_WRITE_TOKENS = "gen_ai.usage.cache_write.input_tokens"
REASONING_TOKENS = "gen_ai.usage.reasoning.output_tokens"
MODALITY = "gen_ai.token.modality"

TOOL_NAME = "gen_ai.tool.name"
TOOL_TYPE = "gen_ai.tool.type"
TOOL_CALL_ID = "gen_ai.tool.call.id"

INPUT_MESSAGES = "gen_ai.input.messages"
OUTPUT_MESSAGES = "gen_ai.output.messages"
SYSTEM_INSTRUCTIONS = "gen_ai.system_instructions"
TOOL_DEFINITIONS = "gen_ai.tool.definitions"
TOOL_ARGUMENTS = "gen_ai.tool.call.arguments"
TOOL_RESULT = "gen_ai.tool.call.result"
CONTENT = (
    INPUT_MESSAGES,
    OUTPUT_MESSAGES,
    SYSTEM_INSTRUCTIONS,
    TOOL_DEFINITIONS,
    TOOL_ARGUMENTS,
    TOOL_RESULT,
)

RUN_OUTCOME = "roundtrace.run.outcome"
RUN_ROUNDS = "roundtrace.run.rounds"
RUN_INPUT_TOKENS = "roundtrace.run.input_tokens"
RUN_OUTPUT_TOKENS = "roundtrace.run.output_tokens"
RUN_COST = "roundtrace.run.cost_usd"
RUN_UNPRICED_ROUNDS = "roundtrace.run.unpriced_rounds"
RUN_TOTAL_INPUT_TOKENS = "roundtrace.run.total_input_tokens"
RUN_TOTAL_OUTPUT_TOKENS = "roundtrace.run.total_output_tokens"
RUN_TOTAL_COST = "roundtrace.run.total_cost_usd"
RUN_COST_IS_COMPLETE = "roundtrace.run.cost_is_complete"
RUN_COST_BY_TOOL = "roundtrace.run.estimated_cost_by_tool"
RUN_MODEL_REFUSALS = "roundtrace.run.model_refusals"
RUN_TOOL_REFUSALS = "roundtrace.run.tool_refusals"
RUN_REPEAT_NOTICES = "roundtrace.run.repeat_notices"

ROUND_INDEX = "roundtrace.round.index"
ROUND_OUTCOME = "roundtrace.round.outcome"
ROUND_TOOL_CALLS = "roundtrace.round.tool_calls"
ROUND_REFUSAL_REASON = "roundtrace.round.refusal_reason"
ROUND_COST = "roundtrace.round.cost_usd"
ROUND_COST_IS_COMPLETE = "roundtrace.round.cost_is_complete"
ROUND_DECLINED = "roundtrace.round.declined_in_text"
ROUND_INPUT_TOKENS = "roundtrace.round.input_tokens"
ROUND_OUTPUT_TOKENS = "roundtrace.round.output_tokens"
ROUND_OMITTED_MESSAGES = "roundtrace.round.omitted_messages"
ROUND_DROPPED_MESSAGES = "roundtrace.round.dropped_messages"

TOOL_INFERRED = "roundtrace.tool.inferred"
TOOL_OUTCOME = "roundtrace.tool.outcome"
TOOL_REPEAT_COUNT = "roundtrace.tool.repeat_count"

LABELS_DROPPED = "roundtrace.labels_dropped"

MARKER = "roundtrace.marker"
EVENT_PREFIX = "roundtrace."
GUARD_PREFIX = "roundtrace.guard."
GUARD_EVENT = "roundtrace.guard.event"
GUARD_APPLIED = "roundtrace.guard.applied"


@dataclass(frozen=True, eq=False)  # Hashing by identity is quicker.
class Metric:
    """A histogram, a counter or a gauge."""

    name: str
    unit: str
    description: str
    buckets: tuple[float, ...] = ()
    """Only a histogram has these."""
    is_gauge: bool = False


_SECONDS = tuple(0.01 * 2**power for power in range(14))
_RUN_SECONDS = (
    *(0.1 * 2**power for power in range(13)),
    900,
    1800,
    3600,
    7200,
    14400,
    43200,
    86400,
)
_TOKENS = tuple(4**power for power in range(14))
_CALLS = tuple(2**power for power in range(8))
_INFERENCE = "gen_ai.client.inference."

ROUND_SECONDS = Metric(_INFERENCE + "duration", "s", "Duration of a round", _SECONDS)
FIRST_CHUNK_SECONDS = Metric(
    _INFERENCE + "time_to_first_chunk", "s", "Time to a stream's first output", _SECONDS
)
ROUND_INPUT = Metric(
    _INFERENCE + "operation.input_tokens", "{token}", "Input tokens of a round", _TOKENS
)
ROUND_OUTPUT = Metric(
    _INFERENCE + "operation.output_tokens", "{token}", "Output tokens of a round", _TOKENS
)
RUN_SECONDS = Metric("gen_ai.invoke_agent.duration", "s", "Duration of a run", _RUN_SECONDS)
ROUNDS_PER_RUN = Metric(
    "gen_ai.invoke_agent.inference_calls", "{inference_call}", "Rounds in a run", _CALLS
)
TOOL_CALLS_PER_RUN = Metric(
    "gen_ai.invoke_agent.tool_calls", "{tool_call}", "Tool calls in a run", _CALLS
)
TOOL_SECONDS = Metric("gen_ai.execute_tool.duration", "s", "Duration of a tool call", _SECONDS)

INPUT_TOTAL = Metric(_INFERENCE + "usage.input_tokens", "{token}", "Input tokens, cache included")
OUTPUT_TOTAL = Metric(
    _INFERENCE + "usage.output_tokens", "{token}", "Output tokens, reasoning included"
)
CACHE_READ_TOTAL = Metric(
    _INFERENCE + "usage.cache_read.input_tokens", "{token}", "Input tokens read from a cache"
)
CACHE_WRITE_TOTAL = Metric(
    _INFERENCE + "usage.cache_write.input_tokens", "{token}", "Input tokens written to a cache"
)
REASONING_TOTAL = Metric(
    _INFERENCE + "usage.reasoning.output_tokens", "{token}", "Output tokens spent on reasoning"
)
RUNS = Metric("roundtrace.runs", "{run}", "Runs, by outcome")
OPEN_RUNS = Metric("roundtrace.open_runs", "{run}", "Runs in progress", is_gauge=True)
OLDEST_RUN_AGE = Metric(
    "roundtrace.oldest_run_age", "s", "Age of the oldest run in progress", is_gauge=True
)
ROUNDS = Metric("roundtrace.rounds", "{round}", "Rounds, by outcome")
UNKNOWN_USAGE_ROUNDS = Metric(
    "roundtrace.unknown_usage_rounds", "{round}", "Rounds for which no usage was reported"
)
DECLINES = Metric("roundtrace.declines_in_text", "{round}", "Answers that seem to decline")
TOOL_CALLS = Metric("roundtrace.tool_calls", "{tool_call}", "Tool calls, by outcome")
GUARD_EVENTS = Metric("roundtrace.guard.events", "{event}", "Guard decisions")
COST = Metric("roundtrace.cost", "{USD}", "Estimated cost in US dollars")
TOOL_INPUT_ESTIMATE = Metric(
    "roundtrace.tool.estimated_input_tokens", "{token}", "Input tokens that are a tool's results"
)
TOOL_COST_ESTIMATE = Metric(
    "roundtrace.tool.estimated_cost", "{USD}", "The part of the cost that is a tool's results"
)

METRICS = tuple(value for value in list(globals().values()) if isinstance(value, Metric))

# For each part of the usage, by genai-prices' name: its counter, modality and span attribute.
MODALITY_PARTS = {
    detail: (counter, modality, f"gen_ai.usage.{modality}.{suffix}")
    for modality in ("text", "image", "audio")
    for detail, counter, suffix in (
        (f"input_{modality}_tokens", INPUT_TOTAL, "input_tokens"),
        (f"output_{modality}_tokens", OUTPUT_TOTAL, "output_tokens"),
        (f"cache_{modality}_read_tokens", CACHE_READ_TOTAL, "cache_read.input_tokens"),
    )
}
