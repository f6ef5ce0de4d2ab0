"""Has the official GenAI instrumentations leave to us the calls that we record."""

import sys
from types import ModuleType
from typing import Any

from opentelemetry import context as otel

from .._context import current_frame
from .._safety import contained
from .patching import Method, replace_method

_HOOKED_PROVIDERS = (
    "openai",
    "anthropic",
    "azure.ai.openai",
    "gcp.",
    "gemini",
    "vertex_ai",
    "aws.bedrock",
)
# Only the name of the function that traces them tells these from a framework's Converse call.
_UNSEEN_BEDROCK_CALLS = ("invoke_model", "retrieve_and_generate")


def patch(module: ModuleType) -> None:
    key = getattr(module, "CLIENT_INFERENCE_CONTEXT_KEY", None)
    if key is None:  # a version that cannot be asked
        return

    def wrap(original: Method) -> Method:
        def inference(*args: Any, **kwargs: Any) -> Any:
            frame = current_frame()
            with contained("quieting the official instrumentation"):
                provider = args[1] if args[1:] else kwargs.get("provider", "")
                is_ours = (
                    provider.startswith(_HOOKED_PROVIDERS)
                    and kwargs.get("operation_name") != "interactions.create"
                    and not sys._getframe(1).f_code.co_name.endswith(_UNSEEN_BEDROCK_CALLS)
                )
                if frame and (frame.in_round or is_ours):
                    # Their own way to say that an outer instrumentation has the call.
                    kwargs["context"] = otel.set_value(
                        key, module.InferenceData(), kwargs.get("context")
                    )
            return original(*args, **kwargs)

        return inference

    replace_method(module, "TelemetryHandler.inference", wrap)
