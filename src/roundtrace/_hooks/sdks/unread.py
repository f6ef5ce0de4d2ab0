"""Notices model calls that we cannot read, so that a run's cost does not pass for complete."""

import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

from roundtrace._base.safety import contained
from roundtrace._hooks.patching import Method, replace_method
from roundtrace._hooks.routes import routes_to
from roundtrace._runtime.context import current_frame
from roundtrace._runtime.unread import note_unread_call

_MODEL_SOCKET = re.compile(r"(/(v1|openai)/(realtime|responses)|BidiGenerate\w+)/?$")
# The requests of Google's and xAI's gRPC clients.
_MODEL_MESSAGE = re.compile(
    r"(google|xai).*\.(GenerateContent|(Batch)?Embed(Contents?)?|\w*Predict|GetCompletions)Request"
)


def _is_model_message(message: Any, *_: Any) -> object:
    return _MODEL_MESSAGE.fullmatch(f"{type(message).__module__}.{type(message).__name__}")


def _is_model_socket(protocol: Any, *_: Any) -> object:
    uri = getattr(protocol, "uri", None) or protocol.wsuri  # It was renamed in version 15.
    return _MODEL_SOCKET.search(uri.path)


def _is_model_post(opener: Any, request: Any, *_: Any) -> object:
    routes = routes_to(request.full_url) if request.get_method() == "POST" else []
    return any(route.endpoint.is_known for route in routes)


# By module: the function that every call passes through, its name for users, and the test.
_WAYS: dict[str, tuple[str, str, Callable[..., object]]] = {
    "grpc": ("_common.serialize", "gRPC", _is_model_message),
    "websockets.client": ("ClientProtocol.send_text", "a websocket", _is_model_socket),
    "urllib.request": ("OpenerDirector._open", "urllib", _is_model_post),
}


def patch(module: ModuleType) -> None:
    method, through, is_model_call = _WAYS[module.__name__]

    def wrap(original: Method) -> Method:
        def send(*args: Any, **kwargs: Any) -> Any:
            if current_frame():
                with contained("reading a request"):
                    if is_model_call(*args):
                        note_unread_call(through)
            return original(*args, **kwargs)

        return send

    replace_method(module, method, wrap)
