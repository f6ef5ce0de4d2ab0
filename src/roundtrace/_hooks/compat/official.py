"""Keeps the official GenAI instrumentations from recording the calls that we record."""

import re
import sys
from types import ModuleType
from typing import Any

from opentelemetry import context as otel

from roundtrace._base.safety import contained
from roundtrace._hooks.patching import Method, is_hooked, replace_method
from roundtrace._runtime.context import current_frame

# By the start of the provider's name: the SDK's package, and the module of it that we hook.
_SDKS = {
    "openai": ("openai", "openai._base_client"),
    "azure.ai.openai": ("openai", "openai._base_client"),
    "anthropic": ("anthropic", "anthropic._base_client"),
    "gcp.": ("google.genai", "google.genai.models"),
    "gemini": ("google.genai", "google.genai.models"),
    "vertex_ai": ("google.genai", "google.genai.models"),
    "aws.bedrock": ("botocore", "botocore.client"),
}
# We cannot read these calls. Only the name of the function that traces one tells it apart.
_UNREAD_CALLS = re.compile("retrieve_and_generate|interactions")


def _is_recorded(provider: str) -> bool:
    """False also if our hook does not fit the installed SDK, so that their span is the only one."""
    return any(
        provider.startswith(prefix) and (package not in sys.modules or is_hooked(module))
        for prefix, (package, module) in _SDKS.items()
    )


def patch(module: ModuleType) -> None:
    key = getattr(module, "CLIENT_INFERENCE_CONTEXT_KEY", None)
    if key is None:  # This version has no way to be told.
        return

    def wrap(original: Method) -> Method:
        def inference(*args: Any, **kwargs: Any) -> Any:
            frame = current_frame()
            with contained("quieting the official instrumentation"):
                provider = args[1] if args[1:] else kwargs.get("provider", "")
                caller = sys._getframe(1).f_code.co_name
                is_ours = _is_recorded(provider) and not _UNREAD_CALLS.search(caller)
                if frame and (frame.in_round or is_ours):
                    # This key is how those packages say that an outer one records the call.
                    kwargs["context"] = otel.set_value(
                        key, module.InferenceData(), kwargs.get("context")
                    )
            return original(*args, **kwargs)

        return inference

    replace_method(module, "TelemetryHandler.inference", wrap)
