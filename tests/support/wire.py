"""What each provider sends for one turn of a scripted model, whole or streamed."""

import base64
import binascii
import json
import struct
from dataclasses import dataclass, field


@dataclass
class Turn:
    text: str = "Done."
    calls: list = field(default_factory=list)
    """(name, arguments) pairs."""
    refusal: bool = False
    truncated: bool = False
    input_tokens: int = 100
    output_tokens: int = 20
    from_code: bool = False
    """The calls come from code execution, so only results may answer them."""
    status: int = 200
    error: dict | None = None
    body: object = None
    """Sent in place of the generated reply: an object, or a list of stream events."""
    cut: bool = False
    """The connection is lost half-way."""
    hang: object = None
    """Called when the server stops half-way, or before a whole reply, until the client leaves."""
    reuses_ids: bool = False
    # Filled in by the server:
    ids: list = field(default_factory=list)
    reply_id: str = "reply_0"
    signature: str | None = None


def calling(name="search", **arguments):
    return Turn(calls=[(name, arguments)])


def pieces(text):
    return [text[start : start + 4] for start in range(0, len(text), 4)]


def identified(turn):
    return [(i, name, args) for i, (name, args) in zip(turn.ids, turn.calls, strict=True)]


def chat(turn, request, stream):
    calls = [
        {"id": i, "type": "function", "function": {"name": name, "arguments": json.dumps(args)}}
        for i, name, args in identified(turn)
    ]
    reason = "length" if turn.truncated else "tool_calls" if calls else "stop"
    key = "refusal" if turn.refusal else "content"
    usage = {"prompt_tokens": turn.input_tokens, "completion_tokens": turn.output_tokens}
    usage["total_tokens"] = turn.input_tokens + turn.output_tokens
    head = {"id": turn.reply_id, "created": 1, "model": request["model"]}
    if not stream:
        message = {"role": "assistant", "content": None, key: turn.text}
        message |= {"tool_calls": calls} if calls else {}
        choice = {"index": 0, "message": message, "finish_reason": reason}
        return {**head, "object": "chat.completion", "choices": [choice], "usage": usage}
    deltas = [{"role": "assistant"}, *({key: piece} for piece in pieces(turn.text))]
    for index, call in enumerate(calls):
        opening = {**call, "index": index, "function": {**call["function"], "arguments": ""}}
        deltas.append({"tool_calls": [opening]})
        for piece in pieces(call["function"]["arguments"]):
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": reason})
    head["object"] = "chat.completion.chunk"
    chunks = [{**head, "choices": [choice]} for choice in choices]
    if (request.get("stream_options") or {}).get("include_usage"):
        chunks.append({**head, "choices": [], "usage": usage})
    return chunks


def responses(turn, request, stream):
    kind, key = ("refusal", "refusal") if turn.refusal else ("output_text", "text")
    part = {"type": kind, key: turn.text} | ({} if turn.refusal else {"annotations": []})
    message = {
        "type": "message",
        "id": f"msg_{turn.reply_id}",
        "role": "assistant",
        "status": "completed",
    }
    output = [{**message, "content": [part]}] + [
        {"type": "function_call", "id": f"fc_{i}", "call_id": i, "name": name}
        | {"arguments": json.dumps(args), "status": "completed"}
        | ({"caller": {"type": "program", "caller_id": "program_1"}} if turn.from_code else {})
        for i, name, args in identified(turn)
    ]
    head = {"id": turn.reply_id, "object": "response", "created_at": 1, "model": request["model"]}
    head |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    usage = {
        "input_tokens": turn.input_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": turn.output_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": turn.input_tokens + turn.output_tokens,
    }
    whole = {**head, "status": "completed", "output": output, "usage": usage}
    if turn.truncated:
        whole |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    if not stream:
        return whole
    at = {"item_id": message["id"], "output_index": 0, "content_index": 0}
    events = [
        {"type": "response.created", "response": {**head, "status": "in_progress", "output": []}},
        {
            "type": "response.output_item.added",
            "output_index": 0,
            "item": {**message, "content": []},
        },
        {"type": "response.content_part.added", **at, "part": {**part, key: ""}},
        *(
            {"type": f"response.{kind}.delta", **at, "delta": p, "logprobs": []}
            for p in pieces(turn.text)
        ),
        {"type": "response.output_item.done", "output_index": 0, "item": output[0]},
    ]
    for index, item in enumerate(output[1:], 1):
        at = {"output_index": index}
        events += [
            {"type": "response.output_item.added", **at, "item": {**item, "arguments": ""}},
            {"type": "response.function_call_arguments.delta", **at, "item_id": item["id"]}
            | {"delta": item["arguments"]},
            {"type": "response.output_item.done", **at, "item": item},
        ]
    events.append({"type": f"response.{whole['status']}", "response": whole})
    return [{**event, "sequence_number": n} for n, event in enumerate(events)]


def _claude_stop_reason(turn, refusal):
    if turn.refusal or turn.truncated:
        return refusal if turn.refusal else "max_tokens"
    return "tool_use" if turn.calls else "end_turn"


def messages(turn, request, stream):
    blocks = [{"type": "text", "text": turn.text}]
    if turn.signature:
        blocks.insert(
            0, {"type": "thinking", "thinking": "Let me see.", "signature": turn.signature}
        )
    caller = (
        {"caller": {"type": "code_execution_20250825", "tool_id": "srv_1"}}
        if turn.from_code
        else {}
    )
    blocks += [
        {"type": "tool_use", "id": i, "name": n, "input": a, **caller}
        for i, n, a in identified(turn)
    ]
    stop = {"stop_reason": _claude_stop_reason(turn, "refusal"), "stop_sequence": None}
    usage = {"input_tokens": turn.input_tokens, "output_tokens": turn.output_tokens}
    head = {"id": turn.reply_id, "type": "message", "role": "assistant"}
    head["model"] = request.get("model", "claude-sonnet-4-5")
    if not stream:
        return {**head, "content": blocks, **stop, "usage": usage}
    opening = {**head, "content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 3}}
    events = [{"type": "message_start", "message": opening}]
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            empty, deltas = (
                {"text": ""},
                [{"type": "text_delta", "text": p} for p in pieces(turn.text)],
            )
        elif block["type"] == "thinking":
            empty = {"thinking": "", "signature": ""}
            deltas = [{"type": f"{key}_delta", key: block[key]} for key in empty]
        else:
            empty, arguments = {"input": {}}, pieces(json.dumps(block["input"]))
            deltas = [{"type": "input_json_delta", "partial_json": p} for p in arguments]
        events.append(
            {"type": "content_block_start", "index": index, "content_block": block | empty}
        )
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    ending = {
        "type": "message_delta",
        "delta": stop,
        "usage": {"output_tokens": turn.output_tokens},
    }
    return [*events, ending, {"type": "message_stop"}]


def gemini(turn, request, stream):
    calls = [{"functionCall": {"name": name, "args": args}} for name, args in turn.calls]
    if calls:
        calls[0]["thoughtSignature"] = "c2lnbmVk"
    reason = "SAFETY" if turn.refusal else "MAX_TOKENS" if turn.truncated else "STOP"
    usage = {"promptTokenCount": turn.input_tokens, "candidatesTokenCount": turn.output_tokens}
    usage["totalTokenCount"] = turn.input_tokens + turn.output_tokens

    def response(parts, last):
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0}
        return {
            "candidates": [candidate | ({"finishReason": reason} if last else {})],
            "usageMetadata": usage if last else {"promptTokenCount": turn.input_tokens},
            "modelVersion": request["model"],
            "responseId": turn.reply_id,
        }

    if not stream:
        return response([{"text": turn.text}, *calls], True)
    *early, last = pieces(turn.text)
    return [
        *(response([{"text": p}], False) for p in early),
        response([{"text": last}, *calls], True),
    ]


def converse(turn, request, stream):
    blocks = [{"text": turn.text}]
    if turn.signature:
        reasoning = {"text": "Let me see.", "signature": turn.signature}
        blocks.insert(0, {"reasoningContent": {"reasoningText": reasoning}})
    blocks += [{"toolUse": {"toolUseId": i, "name": n, "input": a}} for i, n, a in identified(turn)]
    stop = {"stopReason": _claude_stop_reason(turn, "guardrail_intervened")}
    usage = {"inputTokens": turn.input_tokens, "outputTokens": turn.output_tokens}
    usage["totalTokens"] = turn.input_tokens + turn.output_tokens
    metadata = {"usage": usage, "metrics": {"latencyMs": 1}}
    if not stream:
        return {"output": {"message": {"role": "assistant", "content": blocks}}, **stop, **metadata}
    events = [{"messageStart": {"role": "assistant"}}]
    for index, block in enumerate(blocks):
        at = {"contentBlockIndex": index}
        if use := block.get("toolUse"):
            start = {"toolUse": {"toolUseId": use["toolUseId"], "name": use["name"]}}
            events.append({"contentBlockStart": {**at, "start": start}})
            deltas = [{"toolUse": {"input": p}} for p in pieces(json.dumps(use["input"]))]
        elif "text" in block:
            deltas = [{"text": p} for p in pieces(turn.text)]
        else:
            deltas = [{"reasoningContent": {key: value}} for key, value in reasoning.items()]
        events += [{"contentBlockDelta": {**at, "delta": delta}} for delta in deltas]
        events.append({"contentBlockStop": at})
    return [*events, {"messageStop": stop}, {"metadata": metadata}]


def ollama(turn, request, stream):
    calls = [{"function": {"name": name, "arguments": args}} for name, args in turn.calls]
    counts = {"prompt_eval_count": turn.input_tokens, "eval_count": turn.output_tokens}
    end = {"done": True, "done_reason": "length" if turn.truncated else "stop", **counts}

    def line(text, calls=None, done=False, **more):
        message = {"role": "assistant", "content": text, "tool_calls": calls}
        return {"model": request["model"], "message": message, "done": done, **more}

    if not stream:
        return line(turn.text, calls, **end)
    return [*map(line, pieces(turn.text)), *(line("", [call]) for call in calls), line("", **end)]


REPLIES = {
    "ollama": ollama,
    "chat": chat,
    "responses": responses,
    "messages": messages,
    "gemini": gemini,
    "converse": converse,
}


def aws_frame(kind, payload):
    headers = b""
    for name, value in (
        (":event-type", kind),
        (":content-type", "application/json"),
        (":message-type", "event"),
    ):
        headers += (
            bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    frame = prelude + struct.pack(">I", binascii.crc32(prelude)) + headers + body
    return frame + struct.pack(">I", binascii.crc32(frame))


def encode_stream(api, events, *, on_aws=False):
    """The content type, and the bytes of each event."""
    aws = "application/vnd.amazon.eventstream"
    if api == "converse":
        return aws, [aws_frame(*item) for event in events for item in event.items()]
    if api == "ollama":
        return "application/x-ndjson", [json.dumps(event).encode() + b"\n" for event in events]
    if on_aws:
        wrapped = (base64.b64encode(json.dumps(event).encode()).decode() for event in events)
        return aws, [aws_frame("chunk", {"bytes": data}) for data in wrapped]
    named = api in ("responses", "messages")
    frames = [
        (f"event: {event.get('type')}\n" if named else "") + f"data: {json.dumps(event)}\n\n"
        for event in events
    ]
    frames += ["data: [DONE]\n\n"] if api == "chat" else []
    return "text/event-stream", [frame.encode(errors="replace") for frame in frames]
