"""Where each SDK is intercepted. Nothing is patched before the first run or `defaults()`."""

import importlib
import threading
from functools import partial
from types import ModuleType

from roundtrace._base.safety import contained

# The module to patch, and ours that has the function `patch(module)` for it.
HOOKS = {
    "concurrent.futures.thread": "compat.threads",
    "openai._base_client": "sdks.openai",
    "anthropic._base_client": "sdks.anthropic",
    "google.genai.models": "sdks.google",
    "botocore.client": "sdks.bedrock",
    "aiobotocore.client": "sdks.bedrock",
    "httpx": "sdks.httpx",
    "httpx2": "sdks.httpx",
    "requests.sessions": "sdks.requests",
    "aiohttp.client": "sdks.aiohttp",
    "websockets.client": "sdks.unread",
    "grpc": "sdks.unread",
    "urllib.request": "sdks.unread",
    "dspy._vendor.lm15.transports._sync": "sdks.lm15",
    "dspy._vendor.lm15.transports._async": "sdks.lm15",
    "lm15.transports._sync": "sdks.lm15",
    "lm15.transports._async": "sdks.lm15",
    "opentelemetry.util.genai.handler": "compat.official",
    "mcp.client.session": "sdks.mcp",
    "langchain_openai.chat_models.base": "compat.answer_tools",
    "pydantic_ai.models": "compat.answer_tools",
    "langchain_anthropic.chat_models": "compat.answer_tools",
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
                register_post_import_hook(partial(_patch, hook), target)
            _installed = True


def _patch(hook: str, module: ModuleType) -> None:
    with contained(f"hooking {module.__name__}"):
        importlib.import_module(f"{__name__}.{hook}").patch(module)
