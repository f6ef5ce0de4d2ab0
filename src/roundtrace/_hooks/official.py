"""Has the official GenAI instrumentations leave to us the calls that we record."""

from types import ModuleType
from typing import Any

from opentelemetry import context as otel

from .._context import current_frame
from .._safety import contained
from .patching import Method, replace_method

_HOOKED_PROVIDERS = ("openai", "anthropic", "azure.ai.openai", "gcp.", "aws.bedrock")


def patch(module: ModuleType) -> None:
    key = getattr(module, "CLIENT_INFERENCE_CONTEXT_KEY", None)
    if key is None:  # a version that cannot be asked
        return

    def wrap(original: Method) -> Method:
        def inference(*args: Any, **kwargs: Any) -> Any:
            frame = current_frame()
            with contained("quieting the official instrumentation"):
                provider = args[1] if args[1:] else kwargs.get("provider", "")
                if frame and (frame.in_round or provider.startswith(_HOOKED_PROVIDERS)):
                    # Their own way to say that an outer instrumentation has the call.
                    kwargs["context"] = otel.set_value(
                        key, module.InferenceData(), kwargs.get("context")
                    )
            return original(*args, **kwargs)

        return inference

    replace_method(module, "TelemetryHandler.inference", wrap)
