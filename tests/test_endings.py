"""Every finish reason and output item in the installed SDKs' types has a meaning here."""

import typing
from contextlib import suppress

import anthropic
import botocore.session
import openai
import pytest
from google.genai import types
from openai.types.chat import chat_completion
from openai.types.responses import ResponseOutputItem, response
from support.mocked import chat_run, chunk, client_for, completion
from support.wire import Turn

import roundtrace
from roundtrace._base.vendors import ENDINGS
from roundtrace._formats import openai_responses

GATEWAY = "https://llm.example/v1"


def words(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    if isinstance(annotation, type) and hasattr(annotation, "model_fields"):
        return words(annotation.model_fields["type"].annotation)
    return [word for member in typing.get_args(annotation) for word in words(member)]


BEDROCK = botocore.session.get_session().get_service_model("bedrock-runtime")
REASONS = {
    "chat": words(chat_completion.Choice.model_fields["finish_reason"].annotation),
    "responses": words(response.IncompleteDetails.model_fields["reason"].annotation),
    "messages": words(anthropic.types.beta.BetaStopReason) + words(anthropic.types.StopReason),
    "gemini": [reason.value for reason in types.FinishReason][1:],
    "converse": BEDROCK.shape_for("StopReason").enum,
}
OUTCOMES = {"done": "answer", "truncated": "truncated", "error": "error"}
BODIES = {
    "chat": lambda reason: completion(finish=reason),
    "responses": lambda reason: {"status": "incomplete", "incomplete_details": {"reason": reason}},
    "messages": lambda reason: {"stop_reason": reason, "content": []},
    "gemini": lambda reason: {"candidates": [{"finishReason": reason}]},
    "converse": lambda reason: {"stopReason": reason},
}


def ask(api, clients):
    match api:
        case "chat":
            clients.get("openai").chat.completions.create(model="m", messages=[])
        case "responses":
            clients.get("openai").responses.create(model="m", input="Hi")
        case "messages":
            clients.get("anthropic").messages.create(model="m", max_tokens=1, messages=[])
        case "gemini":
            clients.get("google").models.generate_content(model="m", contents="Hi")
        case "converse":
            clients.get("bedrock").converse(modelId="m", messages=[])


def outcomes(captured):
    return [span.attributes["roundtrace.round.outcome"] for span in captured.rounds]


@pytest.mark.parametrize("api", REASONS)
def test_every_finish_reason(api, model, clients, captured):
    # OTHER has no meaning of its own, so the output decides, as for a reason that we do not know.
    meanings = [ENDINGS.get(r.lower(), "error" if r == "OTHER" else None) for r in REASONS[api]]
    assert None not in meanings, dict(zip(REASONS[api], meanings, strict=True))
    model.strict = False
    for reason in REASONS[api]:
        model.plays(Turn(body=BODIES[api](reason)))
        roundtrace.agent(ask)(api, clients)
    assert outcomes(captured) == [OUTCOMES.get(meaning, "refusal") for meaning in meanings] != []


# These ask nothing of the client, and cost nothing beside their tokens.
PLAIN_ITEMS = """
    message reasoning reasoning_deadline current_time_reminder program additional_tools compaction
    mcp_list_tools mcp_approval_response configuration_update
"""
PLAIN_BLOCKS = """
    text thinking redacted_thinking tool_use server_tool_use mcp_tool_use container_upload
    compaction fallback mcp_tool_listing
"""


def test_every_output_item():
    known = {*openai_responses._ARGUMENTS_OF, *openai_responses.HOSTED_CALLS, *PLAIN_ITEMS.split()}
    items = [kind for kind in words(ResponseOutputItem) if not kind.endswith("_output")]
    assert len(items) > 10
    assert set(items) <= known
    blocks = words(anthropic.types.beta.BetaContentBlock)
    assert {b for b in blocks if not b.endswith("_tool_result")} <= set(PLAIN_BLOCKS.split())


@pytest.mark.parametrize("kind", ["video_metadata_call", "tool_search_call", "invented_call"])
@pytest.mark.parametrize(("side", "outcome"), [("client", "tool_calls"), ("server", "answer")])
def test_an_item_that_either_side_may_run(kind, side, outcome, captured):
    body = {"status": "completed", "output": [{"type": kind, "call_id": "1", "execution": side}]}
    roundtrace.agent(client_for(body).responses.create)(model="m", input="Hi")
    assert outcomes(captured) == [outcome]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("choice", "content", "outcome"),
    [
        ({"finish": "content_filter: RECITATION"}, None, "refusal"),
        ({"finish": "function_call_filter: MALFORMED_FUNCTION_CALL"}, None, "error"),
        ({"finish": "insufficient_system_resource"}, "Half", "error"),
        ({"finish": "abort"}, "Half", "error"),
        ({"finish": "model_length"}, "Half", "truncated"),
        ({"finish": "stop", "native_finish_reason": "PROHIBITED_CONTENT"}, None, "refusal"),
        ({"finish": "stop", "native_finish_reason": "something new"}, "Whole", "answer"),
        ({"finish": "error", "error": {"code": 502}}, "Half", "error"),
        ({"finish": "something new"}, "Whole", "answer"),
        ({"finish": "something new"}, None, "error"),
    ],
    ids=str,
)
def test_compatible_servers(choice, content, outcome, stream, captured):
    streamed = [chunk({"content": content}), chunk({}, **choice)]
    chat_run(streamed if stream else completion(content=content, **choice), GATEWAY)
    assert outcomes(captured) == [outcome]


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        ({"type": "content_filter", "message": "High risk."}, "refusal"),
        ({"message": "Content Exists Risk"}, "refusal"),
        ({"code": "1301"}, "refusal"),
        ({"code": "context_length_exceeded"}, "error"),
    ],
)
def test_a_block_that_comes_as_an_error(error, outcome, captured):
    with suppress(openai.BadRequestError):
        chat_run((400, {"error": error}), GATEWAY)
    assert outcomes(captured) == [outcome]
