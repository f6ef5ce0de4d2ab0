"""Notices model calls over websockets and gRPC, so that a run's cost does not pass for complete."""

import re
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from roundtrace._base.safety import contained
from roundtrace._hooks.patching import Method, replace_method
from roundtrace._runtime.context import current_frame
from roundtrace._runtime.unread import note_unread_call

_MODEL_SOCKET = re.compile(r"(/(v1|openai)/(realtime|responses)|BidiGenerate\w+)/?$")
# The requests of Google's and xAI's gRPC clients.
_MODEL_MESSAGE = re.compile(
    r"(google|xai).*\.(GenerateContent|(Batch)?Embed(Contents?)?|\w*Predict|GetCompletions)Request"
)


def patch(module: ModuleType) -> None:
    if module.__name__ == "grpc":
        replace_method(module, "_common.serialize", partial(_noticing, "gRPC", _is_model_message))
    else:
        wrapper = partial(_noticing, "a websocket", _is_model_socket)
        replace_method(module, "ClientProtocol.send_text", wrapper)


def _is_model_message(message: Any) -> object:
    return _MODEL_MESSAGE.fullmatch(f"{type(message).__module__}.{type(message).__name__}")


def _is_model_socket(protocol: Any) -> object:
    uri = getattr(protocol, "uri", None) or protocol.wsuri  # It was renamed in version 15.
    return _MODEL_SOCKET.search(uri.path)


def _noticing(through: str, is_model_call: Callable[[Any], object], original: Method) -> Method:
    def send(first: Any, /, *args: Any, **kwargs: Any) -> Any:
        if current_frame():
            with contained("reading a request"):
                if is_model_call(first):
                    note_unread_call(through)
        return original(first, *args, **kwargs)

    return send
