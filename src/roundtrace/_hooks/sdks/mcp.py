"""The MCP client, whose tool calls we treat like a decorated tool's.

Frameworks drop a result's error flag before the model sees it, so the messages do not show it.
"""

import importlib
from types import ModuleType
from typing import Any

from roundtrace._hooks.patching import Method, replace_method
from roundtrace._loop.loop import ToolUse
from roundtrace._loop.refusals import Refusal
from roundtrace._runtime.execution import begin_tool


def patch(module: ModuleType) -> None:
    replace_method(module, "ClientSession.call_tool", _call_tool)


def _is_error(result: Any) -> bool:
    # Version 1 of the SDK spells the flag as the protocol does.
    return bool(getattr(result, "is_error", None) or getattr(result, "isError", None))


def _as_result(refusal: Refusal) -> Any:
    given = refusal.give()
    if not isinstance(given, str):
        return given
    result = {"content": [{"type": "text", "text": given}], "isError": True}
    return importlib.import_module("mcp.types").CallToolResult.model_validate(result)


def _call_tool(original: Method) -> Method:
    async def call_tool(session: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("name", "arguments"), args, strict=False)) | kwargs
        name, arguments = str(given.get("name")), given.get("arguments") or {}
        activity = begin_tool(ToolUse(name, arguments, gives=str, is_remote=True), _is_error)
        if activity is None:
            return await original(session, *args, **kwargs)
        if isinstance(activity, Refusal):
            return _as_result(activity)
        with activity:
            result = await original(session, *args, **kwargs)
        activity.end(None, result)
        return result

    return call_tool
