"""Work handed to a thread pool belongs to the run that handed it over."""

from types import ModuleType
from typing import Any

from opentelemetry import context as otel

from roundtrace._hooks.patching import Method, replace_method
from roundtrace._runtime.context import ResumableScope, current_frame, defaults_here
from roundtrace._runtime.defaults import current_defaults, handed_over


def patch(module: ModuleType) -> None:
    replace_method(module, "ThreadPoolExecutor.submit", _submit)


def _submit(original: Method) -> Method:
    def submit(self: Any, function: Method, /, *args: Any, **kwargs: Any) -> Any:
        frame, defaults = current_frame(), handed_over(defaults_here())
        # An interpreter pool pickles its work, and could not share a run anyway.
        if (
            not (frame or current_defaults.get())
            or type(self).__name__ == "InterpreterPoolExecutor"
        ):
            return original(self, function, *args, **kwargs)
        # Only our own variables travel: copying the whole context would change the program.
        context = otel.get_current()

        def in_run(*args: Any, **kwargs: Any) -> Any:
            with ResumableScope(frame, context, defaults):
                return function(*args, **kwargs)

        # Where threads inherit context, a new worker would otherwise stay in this run for good.
        with ResumableScope(None, context, None):
            return original(self, in_run, *args, **kwargs)

    return submit
