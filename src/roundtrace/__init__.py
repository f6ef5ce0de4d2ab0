"""OpenTelemetry for the loop of an LLM agent: its rounds, tool calls, cost and guards."""

from types import ModuleType
from typing import TYPE_CHECKING

from ._api.decorators import agent, tool
from ._api.manual import ManualRound
from ._api.run import Run, current_run, defaults, run
from ._api.setup import flush, setup
from ._base.attributes import AttributeValue
from ._base.budget import Budget
from ._base.errors import LimitExceeded, RoundLimitExceeded, ToolRefused
from ._base.options import Listener, Options, RepeatGuard, RoundWarning, RunOptions
from ._base.prices import Price
from ._base.records import (
    LimitReason,
    RefusalReason,
    RoundInfo,
    RoundOutcome,
    ToolCall,
    ToolCost,
    ToolResult,
    Usage,
)
from ._base.version import VERSION as __version__  # noqa: N811
from ._pricing.costs import set_prices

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
    "AttributeValue",
    "Budget",
    "LimitExceeded",
    "LimitReason",
    "Listener",
    "ManualRound",
    "Options",
    "Price",
    "RefusalReason",
    "RepeatGuard",
    "RoundInfo",
    "RoundLimitExceeded",
    "RoundOutcome",
    "RoundWarning",
    "Run",
    "RunOptions",
    "ToolCall",
    "ToolCost",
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
