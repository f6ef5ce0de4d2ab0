"""Work handed to a thread pool belongs to the run that handed it over."""

from types import ModuleType
from typing import Any

from opentelemetry import context as otel

from .._context import Scope, current_frame
from .._options import outer_options
from .patching import Method, replace_method


def patch(module: ModuleType) -> None:
    replace_method(module, "ThreadPoolExecutor.submit", _submit)


def _submit(original: Method) -> Method:
    def submit(self: Any, function: Method, /, *args: Any, **kwargs: Any) -> Any:
        frame, options = current_frame(), outer_options.get()
        # An interpreter pool pickles its work, and could not share a run anyway.
        if (frame is None and options is None) or type(self).__name__ == "InterpreterPoolExecutor":
            return original(self, function, *args, **kwargs)
        # Only our own variables travel: copying the whole context would change the program.
        scope = Scope(frame, otel.get_current())

        def in_run(*args: Any, **kwargs: Any) -> Any:
            token = outer_options.set(options)
            try:
                with scope:
                    return function(*args, **kwargs)
            finally:
                outer_options.reset(token)

        return original(self, in_run, *args, **kwargs)

    return submit
