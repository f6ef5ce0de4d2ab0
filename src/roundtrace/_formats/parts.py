"""The parts of a message, in the shape of the conventions."""

from typing import Any, NamedTuple

from roundtrace._base.records import OPENING_CHARACTERS, Message

from .fields import items, text, view


class Result(NamedTuple):
    """The answer to a tool call, as a request carries it."""

    id: str | None = None
    failed: bool | None = None
    """The provider's flag; None if the format has none."""
    output: Any = None
    """For capture, so without binary data."""
    name: str | None = None
    raw: Any = None
    """As it is sent. Two screenshots differ only here."""


def opening(blocks: Any) -> str:
    """The start of a reply's text, given as text or as blocks of which some have a `text`."""
    if type(blocks) is str:
        return blocks[:OPENING_CHARACTERS]
    found = ""
    for block in map(view, items(blocks)):
        if (piece := text(block.get("text"))) and not block.get("thought"):
            found += piece[: OPENING_CHARACTERS - len(found)]
    return found


def text_part(content: Any, kind: str = "text") -> Message:
    return {"type": kind, "content": content if isinstance(content, str) else ""}


def call_part(name: Any, arguments: Any, call_id: Any) -> Message:
    return {
        "type": "tool_call",
        "id": text(call_id),
        "name": text(name) or "",
        "arguments": arguments,
    }


def result_part(result: Result) -> Message:
    return {"type": "tool_call_response", "id": result.id, "response": result.output}


def server_call_part(kind: str, name: Any, arguments: Any, call_id: Any) -> Message:
    return {
        "type": "server_tool_call",
        "id": text(call_id),
        "name": text(name) or kind,
        "server_tool_call": {"type": kind, "arguments": arguments},
    }


def media_part(modality: str, *, url: Any = None, file_id: Any = None, mime: Any = None) -> Message:
    """A reference to an image, a sound or a document. Inline bytes are never recorded."""
    part: Message = {"type": "blob", "modality": modality}
    if text(file_id):
        part.update(type="file", file_id=file_id)
    elif text(url) and url.startswith("data:"):
        mime = url[5:100].partition(",")[0].partition(";")[0]
    elif text(url):
        part.update(type="uri", uri=url)
    if text(mime):
        part["mime_type"] = mime
    return part


def other_part(vendor: str, kind: Any) -> Message:
    return {"type": f"{vendor}.{text(kind) or 'unknown'}"}


def definition(name: Any, kind: Any = None) -> Message:
    kind = text(kind) or "function"
    return {"type": kind, "name": text(name) or kind}
