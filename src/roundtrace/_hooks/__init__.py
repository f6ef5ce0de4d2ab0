"""Where each SDK is intercepted. Nothing is patched before the first run starts."""

import importlib
import threading
from functools import partial
from types import ModuleType
from typing import NamedTuple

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
    "opentelemetry.util.genai.handler": Hook("official", None),
    "pydantic_ai.models": Hook("answer_tools", None),
    "langchain_anthropic.chat_models": Hook("answer_tools", None),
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
