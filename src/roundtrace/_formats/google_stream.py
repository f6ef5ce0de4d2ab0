"""Gathers a generateContent stream."""

from operator import itemgetter
from typing import Any

from roundtrace._base.records import Reply

from .base import Fold, ReadReply
from .fields import Fields, count, items, view
from .google_fields import snake_fields

_has_value = itemgetter(1)


class _Candidate:
    def __init__(self) -> None:
        self.finish_reason: Any = None
        self.grounding: Any = None
        self.parts: list[Any] = []
        """The parts as they came, but with each stretch of text as (is a thought, its pieces)."""

    def add_text(self, piece: str, thought: bool) -> None:
        if not (self.parts and type(self.parts[-1]) is tuple and self.parts[-1][0] == thought):
            self.parts.append((thought, []))
        self.parts[-1][1].append(piece)

    def body(self) -> Fields:
        parts = [
            {"thought": part[0], "text": "".join(part[1])} if type(part) is tuple else part
            for part in self.parts
        ]
        return {
            "content": {"parts": parts},
            "finish_reason": self.finish_reason,
            "grounding_metadata": self.grounding,
        }


class GenerateFold(Fold):
    def __init__(self, keep_text: bool, read_reply: ReadReply) -> None:
        super().__init__(keep_text)
        self._read_reply = read_reply
        self._body: dict[str, Any] = {}
        self._usage: dict[str, Any] = {}
        self._last_usage: Any = None
        self._candidates: dict[int, _Candidate] = {}

    def skim(self, chunk: Any) -> bool:
        try:
            own = chunk.__dict__  # A Pydantic model's attributes are slower to read.
            (candidate,) = own["candidates"]
            candidate = candidate.__dict__
            (part,) = candidate["content"].__dict__["parts"]
            piece, usage = part.text, own["usage_metadata"]
            if candidate["finish_reason"] or candidate["index"] or candidate["grounding_metadata"]:
                return False
            if not (piece and self.has_output):
                return False
            if usage is not None:
                if usage.__pydantic_fields_set__ != self._last_usage.__pydantic_fields_set__:
                    return False
                self._last_usage = usage
                self.usage_changes += 1
            if self.text_wanted > 0:
                self._take_text(self._candidates[0], piece, bool(part.thought))
        except Exception:
            return False
        return True

    def _usage_so_far(self) -> dict[str, Any]:
        """Counts are cumulative, but a later chunk may leave one out."""
        last = snake_fields(self._last_usage)
        return {**last, **self._usage, **dict(filter(_has_value, last.items()))}

    def add(self, chunk: Any) -> None:
        fields = snake_fields(chunk)
        self.usage_changes += 1
        if (usage := fields.get("usage_metadata")) is not None:
            self._usage = dict(filter(_has_value, self._usage_so_far().items()))
            self._last_usage = usage
        for key in ("response_id", "model_version", "prompt_feedback", "error"):
            if value := fields.get(key):
                self._body[key] = value
        for candidate in map(snake_fields, items(fields.get("candidates"))):
            index = count(candidate.get("index")) or 0
            state = self._candidates.get(index) or self._candidates.setdefault(index, _Candidate())
            state.finish_reason = candidate.get("finish_reason") or state.finish_reason
            state.grounding = candidate.get("grounding_metadata") or state.grounding
            for part in items(view(candidate.get("content")).get("parts")):
                self._take_part(state, part)
            self.finished = all(known.finish_reason for known in self._candidates.values())

    def _take_text(self, state: _Candidate, piece: str, thought: bool) -> None:
        if self.keep_text or not thought:
            self.text_wanted -= len(piece)
            state.add_text(piece, thought)

    def _take_part(self, state: _Candidate, part: Any) -> None:
        fields = snake_fields(part)
        piece = fields.get("text")
        if isinstance(piece, str):
            self.has_output = self.has_output or bool(piece)
            if self.text_wanted > 0 and piece:
                self._take_text(state, piece, bool(fields.get("thought")))
        elif fields:
            self.has_output = True
            if self.keep_text or fields.get("function_call"):
                state.parts.append(part)

    def reply(self) -> Reply:
        candidates = [state.body() for _, state in sorted(self._candidates.items())]
        usage = self._usage_so_far()
        reply = self._read_reply({**self._body, "candidates": candidates, "usage_metadata": usage})
        reply.complete = reply.complete and len(reply.finish_reasons) == len(candidates)
        return reply
