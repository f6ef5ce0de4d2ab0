"""Gathers a Chat Completions stream, in each of the ways that servers cut it up."""

import json
import re
from typing import Any

from roundtrace._base.records import Reply

from .base import Fold, ReadReply
from .fields import Fields, count, items, text, view
from .openai_common import reasoning_in

_HEADER_KEYS = ("id", "model", "service_tier", "usage", "timings", "error")
_CHOICE_KEYS = ("native_finish_reason", "error")
_TEXT_KEYS = ("content", "refusal", "reasoning", "reasoning_content", "thinking")
_TELLING_FIELD = re.compile(
    rb'"(?:(?:finish_reason|tool_calls|function_call|refusal|usage|error)"\s*:(?!\s?null)'
    rb'|index"\s*:\s*[1-9])'
)
# Text with an escape in it, and a list of blocks, match without the group and are parsed in full.
_CONTENT = re.compile(rb'"content"\s*:\s*(?:"([^"\\]*)"|["\[])')


class _Call:
    """A tool call in fragments."""

    def __init__(self) -> None:
        self.id: str | None = None
        self.name = ""
        self.arguments: list[str] = []

    def is_whole(self) -> bool:
        if not (self.name and self.arguments and self.arguments[-1].rstrip().endswith("}")):
            return False
        try:
            return json.loads("".join(self.arguments)) is not None
        except (ValueError, RecursionError):
            return False


class _Choice:
    def __init__(self) -> None:
        self.fields: dict[str, Any] = {"finish_reason": None}
        self.texts: dict[str, list[str]] = {"content": []}
        self.calls: list[_Call] = []
        self._calls_by_index: dict[int | None, _Call] = {}

    def skim_arguments(self, fragment: Any) -> bool:
        own = fragment.__dict__
        function = own["function"].__dict__
        if own["id"] or function["name"] or type(function["arguments"]) is not str:
            return False
        self._calls_by_index[own["index"]].arguments.append(function["arguments"])
        return True

    def add_call(self, fragment: Fields) -> None:
        index, call_id = count(fragment.get("index")), text(fragment.get("id"))
        target = view(fragment.get("function") or fragment.get("custom"))
        name, arguments = text(target.get("name")), target.get("arguments", target.get("input"))
        # Some servers send the arguments whole, as an object.
        piece = json.dumps(arguments, default=str) if type(arguments) is dict else text(arguments)
        call = self._calls_by_index.get(index)
        if call is None and (index is None or not (name or call_id)) and self.calls:
            call = self.calls[-1]
        if call and name and call_id == call.id is not None and piece == "".join(call.arguments):
            piece = None if call.is_whole() else piece  # The server repeats the finished call.
        # Some servers give every call the same index, or none, and some give no ids either.
        has_another_id = call and call_id and call.id and call_id != call.id
        is_next = call and name and (piece or not call_id) and call.is_whole()
        if call is None or (name and has_another_id) or is_next:
            call = self._calls_by_index[index] = _Call()
            self.calls.append(call)
        call.id = call.id or call_id
        if name and name != call.name:
            call.name += name
        if piece:
            call.arguments.append(piece)

    def body(self) -> Fields:
        message: dict[str, Any] = {key: "".join(parts) for key, parts in self.texts.items()}
        message["tool_calls"] = [
            {"id": call.id, "function": {"name": call.name, "arguments": "".join(call.arguments)}}
            for call in self.calls
        ]
        return {**self.fields, "message": message}


class ChatFold(Fold):
    def __init__(self, keep_text: bool, read_reply: ReadReply) -> None:
        super().__init__(keep_text)
        self._read_reply = read_reply
        self._body: dict[str, Any] = {}
        self._choices: dict[int, _Choice] = {}

    def skim(self, chunk: Any) -> bool:
        try:
            own = chunk.__dict__  # A Pydantic model's attributes are slower to read.
            (choice,) = own["choices"]
            choice = choice.__dict__
            delta = choice["delta"].__dict__
            if choice["finish_reason"] or choice["index"] or own["usage"] or delta["refusal"]:
                return False
            # The SDK has no field for reasoning, so that arrives as an extra.
            extras, piece = choice["delta"].__pydantic_extra__, delta["content"]
            if extras and self.keep_text and any(extras.values()):
                return False
            if delta["tool_calls"]:
                return not piece and self._choices[0].skim_arguments(*delta["tool_calls"])
            if not self.has_output or delta["function_call"]:
                return False
            if piece and self.text_wanted > 0:
                if type(piece) is not str:
                    return False
                self._choices[0].texts["content"].append(piece)
                self.text_wanted -= len(piece)
            return bool(piece or extras)
        except Exception:
            return False

    def add(self, chunk: Any) -> bool:
        fields, body = view(chunk), self._body
        for key in _HEADER_KEYS:
            if value := fields.get(key):
                body[key] = value
        if "x_groq" in fields and not fields.get("usage"):
            body["usage"] = view(fields["x_groq"]).get("usage") or body.get("usage")
        choices = items(fields.get("choices"))
        for choice in choices:
            self._take_choice(view(choice))
        self.usage_changes += "usage" in body or "timings" in body
        return not choices and bool(fields.get("usage"))

    def is_only_text(self, event: bytes) -> bool:
        if _TELLING_FIELD.search(event) or event.find(b"[DONE]") >= 0:
            return False
        if self.text_wanted > 0 and (found := _CONTENT.search(event)):
            if found[1] is None or 0 not in self._choices:
                return False
            self._take_text(self._choices[0], "content", found[1].decode(errors="replace"))
        return True

    def _take_choice(self, choice: Fields) -> None:
        index, delta = count(choice.get("index")) or 0, view(choice.get("delta"))
        if (state := self._choices.get(index)) is None:
            state, self.finished = self._choices.setdefault(index, _Choice()), False
        if reason := text(choice.get("finish_reason")):
            state.fields = {"finish_reason": reason, **{k: choice.get(k) for k in _CHOICE_KEYS}}
            self.finished = all(known.fields["finish_reason"] for known in self._choices.values())
        if usage := choice.get("usage"):  # Moonshot puts it here.
            self._body["usage"] = usage
        for key in filter(delta.get, _TEXT_KEYS):
            self.has_output = True
            self._take_text(state, key, delta[key])
            for block in map(view, items(delta[key])):
                self._take_text(state, key, block.get("text"))
                self._take_text(state, "reasoning", reasoning_in(block))
        for fragment in items(delta.get("tool_calls")):
            state.add_call(view(fragment))
        if legacy := delta.get("function_call"):
            state.add_call({"function": legacy})
        if (state.calls and state.calls[-1].name) or delta.get("audio"):
            self.has_output = True

    def _take_text(self, state: _Choice, key: str, piece: Any) -> None:
        is_wanted = self.text_wanted > 0 if key == "content" else self.keep_text or key == "refusal"
        if is_wanted and text(piece):
            state.texts.setdefault(key, []).append(piece)
            self.text_wanted -= len(piece) * (key == "content")

    def reply(self) -> Reply:
        choices = [choice.body() for _, choice in sorted(self._choices.items())]
        reply = self._read_reply({**self._body, "choices": choices})
        # Snowflake sends no finish reason, and ends with the usage. Other servers send usage with
        # every chunk, so usage means the end only once the stream has run out.
        finished = len(reply.finish_reasons) == len(choices)
        reply.complete = bool(choices) and (finished or (self.exhausted and reply.usage.known))
        return reply
