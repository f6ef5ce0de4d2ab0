"""Where each SDK is intercepted. Nothing is patched before the first run starts."""

import importlib
import sys
import threading
from functools import partial
from types import ModuleType
from typing import NamedTuple

from opentelemetry import context as otel

from .._safety import contained


class Hook(NamedTuple):
    module: str
    """Ours, with a function `patch(target)`."""
    distribution: str | None


# By the module to patch.
HOOKS = {
    "concurrent.futures.thread": Hook("threads", None),
    "openai._base_client": Hook("openai", "openai"),
    "anthropic._base_client": Hook("anthropic", "anthropic"),
    "google.genai.models": Hook("google", "google-genai"),
    "botocore.client": Hook("bedrock", "botocore"),
    "aiobotocore.client": Hook("bedrock", "aiobotocore"),
    "litellm.llms.custom_httpx.http_handler": Hook("litellm", "litellm"),
}

_installing = threading.RLock()
_installed = False


def install() -> None:
    """Patch the SDKs that are imported now, and the others as soon as they are."""
    global _installed  # noqa: PLW0603
    if _installed:
        return
    with _installing, contained("hooking the SDKs"):
        if not _installed:
            from wrapt import register_post_import_hook

            for target, hook in HOOKS.items():
                register_post_import_hook(partial(_patch, hook.module), target)
            _installed = True


def _patch(hook: str, module: ModuleType) -> None:
    with contained(f"hooking {module.__name__}"):
        importlib.import_module(f"{__name__}.{hook}").patch(module)


def run_context() -> otel.Context:
    """The trace context in which a run starts.

    The official GenAI instrumentations skip a call made under this key, so tokens count once.
    """
    context = otel.get_current()
    official = sys.modules.get("opentelemetry.util.genai.invocation")
    key = getattr(official, "CLIENT_INFERENCE_CONTEXT_KEY", None)
    if official is not None and key is not None:
        with contained("quieting the official instrumentation"):
            return otel.set_value(key, official.InferenceData(), context)
    return context
