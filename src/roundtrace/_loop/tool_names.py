"""Which of the model's tool names and call ids may be exported while content is off.

A confused model writes its arguments into the name, as in `search(query='...')`, and some servers
build the call's id from the name.
"""

import re

from roundtrace._base.records import OTHER

from .calls import Call
from .conversations import Placement

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_ID = re.compile(r"[A-Za-z0-9_.:|+/=-]{1,256}")


class ToolNames:
    """The tools that a run has offered to the model."""

    def __init__(self, *, with_content: bool) -> None:
        self._with_content = with_content
        self._declared: set[str] = set()

    def read(self, name: str, placement: Placement) -> tuple[str, str]:
        """The name for spans, and the one for metric labels, which must be few."""
        if name not in self._declared:
            tools = placement.format.definitions(placement.request.tools)
            self._declared.update(tool["name"] for tool in tools)
        if name in self._declared:
            return name, name
        # A stored prompt, a tool search or a built-in tool brings names that no request lists.
        may_be_real = not tools or any(tool["type"] not in ("function", "custom") for tool in tools)
        is_safe = self._with_content or (may_be_real and _NAME.fullmatch(name))
        return name if is_safe else OTHER, OTHER


def has_safe_id(call: Call) -> bool:
    call_id = call.id or ""
    repeats_a_hidden_name = call.shown_name != call.name and call.name in call_id
    return bool(_ID.fullmatch(call_id)) and not repeats_a_hidden_name
