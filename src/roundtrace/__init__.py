"""OpenTelemetry for the loop of an LLM agent: its rounds, tool calls, cost and guards."""

from types import ModuleType
from typing import TYPE_CHECKING

from ._decorators import agent, tool
from ._errors import RoundLimitExceeded, ToolRefused
from ._options import RepeatGuard, RoundWarning
from ._records import RoundInfo, ToolCall, ToolResult, Usage
from ._run import Run, current_run, defaults, run
from ._setup import flush, setup
from ._telemetry.prices import Price, set_prices
from ._version import VERSION as __version__  # noqa: N811

if TYPE_CHECKING:
    from . import testing as testing
else:

    def __getattr__(name: str) -> ModuleType:
        # `testing` needs the OpenTelemetry SDK, which is slow to import.
        if name != "testing":
            raise AttributeError(f"module 'roundtrace' has no attribute {name!r}")
        import importlib

        return importlib.import_module("roundtrace.testing")


__all__ = [
    "Price",
    "RepeatGuard",
    "RoundInfo",
    "RoundLimitExceeded",
    "RoundWarning",
    "Run",
    "ToolCall",
    "ToolRefused",
    "ToolResult",
    "Usage",
    "__version__",
    "agent",
    "current_run",
    "defaults",
    "flush",
    "run",
    "set_prices",
    "setup",
    "tool",
]
