"""The request rules that real providers enforce with HTTP 400, each checked apart from our code."""

import hashlib
import json
import re


class Rejected(Exception):  # noqa: N818
    pass


def require(condition, problem):
    if not condition:
        raise Rejected(problem)


def signs(model):
    return bool(re.search(r"claude-\w+-5-5", model))


def signature(history):
    """Claude ties a thinking block to all the text before it, but not to cache markers."""

    def essence(value):
        if isinstance(value, dict):
            kept = (
                "role",
                "content",
                "text",
                "id",
                "tool_use_id",
                "toolResult",
                "toolUseId",
                "json",
            )
            return {key: essence(value[key]) for key in kept if value.get(key) is not None}
        return [essence(item) for item in value] if isinstance(value, list) else value

    return hashlib.sha256(json.dumps(essence(history), sort_keys=True).encode()).hexdigest()


def chat(body, history):
    waiting, previous = [], None
    for message in history:
        role = message["role"]
        require(role in ("system", "developer", "user", "assistant", "tool"), f"role {role}")
        if role == "tool":
            require(message["tool_call_id"] in waiting, "a result without its call")
            require(isinstance(message["content"], (str, list)), "a result of the wrong type")
            waiting.remove(message["tool_call_id"])
        else:
            require(not waiting, "a call without its result")
            mistral_rejects = (
                "mistral" in body["model"] and previous == "tool" and role != "assistant"
            )
            require(not mistral_rejects, f"role {role} after role tool")
            waiting = [call["id"] for call in message.get("tool_calls") or ()]
        previous = role
    require(not waiting, "a call without its result")
    require("tool_choice" not in body or body.get("tools"), "tool_choice without tools")
    return body.get("tool_choice") != "none"


def responses(body, history):
    waiting = []
    for item in history:
        if item.get("type") == "function_call":
            waiting.append(item["call_id"])
        elif item.get("type") == "function_call_output":
            require(item["call_id"] in waiting, "a result without its call")
            waiting.remove(item["call_id"])
        elif item.get("role") != "assistant":
            require(item.get("role") in ("user", "system", "developer"), "a wrong role")
            require(not waiting, "a message between a call and its result")
    require(not waiting, "a call without its result")
    return body.get("tool_choice") != "none"


def messages(body, history):
    waiting, results_only = [], False
    for index, message in enumerate(history):
        content = message["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        require(message["role"] in ("user", "assistant"), "a wrong role")
        require(all(block.get("text") != "" for block in blocks), "an empty text block")
        if message["role"] == "assistant":
            require(not waiting, "a call without its result")
            uses = [block for block in blocks if block["type"] == "tool_use"]
            waiting = [use["id"] for use in uses]
            results_only = any(
                (use.get("caller") or {}).get("type", "direct") != "direct" for use in uses
            )
            for block in blocks:
                if block["type"] == "thinking":
                    require(
                        block["signature"] == signature(history[:index]), "an invalid signature"
                    )
            continue
        for block in blocks:
            if block["type"] == "tool_result":
                require(block["tool_use_id"] in waiting, "a result without its call")
                waiting.remove(block["tool_use_id"])
            else:
                require(not waiting, "text ahead of a result")
                require(not results_only, "text beside the results of code execution")
    require(not waiting, "a call without its result")
    return (body.get("tool_choice") or {}).get("type") != "none"


def gemini(body, history):
    def field(value, camel):
        return value.get(camel) or value.get(re.sub("[A-Z]", lambda m: f"_{m[0].lower()}", camel))

    waiting = []
    for content in history:
        require(content.get("role") in ("user", "model"), "a wrong role")
        parts = content["parts"]
        answered = [r["name"] for part in parts if (r := field(part, "functionResponse"))]
        require(answered == waiting, "responses that do not match the calls")
        require(not answered or len(answered) == len(parts), "text beside function responses")
        calls = [part for part in parts if field(part, "functionCall")]
        require(not calls or field(calls[0], "thoughtSignature"), "a missing thought signature")
        waiting = [field(call, "functionCall")["name"] for call in calls]
    require(not waiting, "a call without its result")
    config = field(body, "toolConfig") or {}
    require(not (config and body.get("cachedContent")), "a tool configuration with cached content")
    return (field(config, "functionCallingConfig") or {}).get("mode") != "NONE"


def converse(body, history):
    claude, waiting = "anthropic." in body["model"], []
    for index, message in enumerate(history):
        require(message["role"] == ("user", "assistant")[index % 2], "roles that do not alternate")
        blocks = message["content"]
        require(all(block.get("text") != "" for block in blocks), "an empty text block")
        answered = [block["toolResult"]["toolUseId"] for block in blocks if "toolResult" in block]
        require(answered == waiting, "results that do not match the calls")
        require(
            all("toolResult" in block for block in blocks[: len(answered)]),
            "text ahead of a result",
        )
        require(claude or not answered or len(answered) == len(blocks), "text beside a result")
        require(not answered or body.get("toolConfig"), "tool blocks without a tool configuration")
        waiting = [block["toolUse"]["toolUseId"] for block in blocks if "toolUse" in block]
        for block in blocks:
            if reasoning := block.get("reasoningContent"):
                signed = reasoning["reasoningText"]["signature"]
                require(signed == signature(history[:index]), "an invalid signature")
    require(not waiting, "a call without its result")
    choice = body.get("additionalModelRequestFields", {}).get("tool_choice")
    require(
        not choice or (claude and "toolChoice" not in body["toolConfig"]), "a stray tool_choice"
    )
    return choice != {"type": "none"}


# Each returns whether the request allows tool calls.
CHECKS = {
    "ollama": lambda body, history: True,
    "chat": chat,
    "responses": responses,
    "messages": messages,
    "gemini": gemini,
    "converse": converse,
}
