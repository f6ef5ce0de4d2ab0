"""Gathers a Messages stream."""

from typing import Any

from roundtrace._base.records import Reply

from .base import Fold, ReadReply
from .fields import Fields, count, items, text, view


class MessagesFold(Fold):
    def __init__(self, keep_text: bool, read_reply: ReadReply) -> None:
        super().__init__(keep_text)
        self._read_reply = read_reply
        self._message: dict[str, Any] = {}
        self._usage: dict[str, Any] = {}
        self._blocks: dict[int | None, dict[str, Any]] = {}
        self._pieces: dict[int | None, list[str]] = {}
        self._taking_arguments: set[int | None] = set()
        """The open blocks that are not text, whose pieces are needed even without content."""

    def skim(self, chunk: Any) -> bool:
        try:
            own = chunk.__dict__  # A Pydantic model's attributes are slower to read.
            if own["type"] != "content_block_delta" or self._taking_arguments:
                return False
            if self.text_wanted > 0:  # For the first piece, and for thinking, a key is missing.
                self._pieces[own["index"]].append(piece := own["delta"].__dict__["text"] + "")
                self.text_wanted -= len(piece)
        except Exception:
            return False
        return True

    def is_only_text(self, event: bytes) -> bool:
        if self.text_wanted > 0 and event.find(b'"text_delta"') >= 0:
            return False
        return event.startswith(b"event: content_block_delta") and event.find(b'"partial_json"') < 0

    def add(self, chunk: Any) -> None:
        event = view(chunk)
        kind = event.get("type")
        if kind == "content_block_delta":
            if self.text_wanted > 0 or self._taking_arguments:
                self._take_delta(count(event.get("index")), view(event.get("delta")))
        elif kind == "content_block_start":
            self._start_block(count(event.get("index")), view(event.get("content_block")))
        elif kind == "content_block_stop":
            block = self._blocks.get(index := count(event.get("index")), {})
            self._taking_arguments.discard(index)
            if block.get("input") == "":
                block["input"] = {}
        elif kind == "message_start":
            message = view(event.get("message"))
            self._take(message, message.get("usage"))
            for at, block in enumerate(items(message.get("content"))):
                self._blocks[at] = dict(view(block))
        elif kind == "message_delta":
            self._take(view(event.get("delta")), event.get("usage"))
            self.finished = "stop_reason" in self._message
        elif kind == "error":
            self._message["error"] = event.get("error")

    def _take_delta(self, index: int | None, delta: Fields) -> None:
        said = text(delta.get("text"))
        if piece := said or text(delta.get("partial_json") or delta.get("thinking")):
            self.has_output = True
            self.text_wanted -= len(said or "")
            if self.keep_text or not delta.get("thinking"):
                self._pieces.setdefault(index, []).append(piece)

    def _take(self, message: Fields, usage: Any) -> None:
        self._message.update(
            {k: v for k in ("id", "model", "stop_reason") if (v := message.get(k))}
        )
        self.usage_changes += 1
        # Counts are cumulative: a later one replaces an earlier one.
        self._usage.update({k: v for k, v in view(usage).items() if v is not None})

    def _start_block(self, index: int | None, fields: Fields) -> None:
        block = self._blocks[index] = dict(fields)
        if block.get("name") or block.get("text"):
            self.has_output = True
        if block.get("type") not in ("text", "thinking"):
            self._taking_arguments.add(index)
        if block.get("input") == {}:
            block["input"] = ""  # Until the block stops, the arguments are still to come.
        if block.get("type") == "fallback":
            self._message["model"] = view(block.get("to")).get("model") or self._message.get(
                "model"
            )

    def reply(self) -> Reply:
        blocks = []
        for index, block in list(self._blocks.items()):
            key = "input" if "input" in block else text(block.get("type")) or "text"
            pieces = self._pieces.get(index)
            blocks.append({**block, key: "".join(pieces)} if pieces else block)
        reply = self._read_reply({**self._message, "content": blocks, "usage": self._usage})
        reply.complete = bool(reply.finish_reasons)
        return reply
