"""Reads and copies a function's annotations without evaluating them.

From Python 3.14, an annotation is evaluated only when it is asked for. So it may name something
that is defined later, or is imported only for type checkers.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    def signature_of(function: Callable[..., Any]) -> inspect.Signature:
        return inspect.signature(function, annotation_format=Format.STRING)

    def share_annotations(function: Callable[..., Any], wrapper: Any) -> None:
        """`functools.wraps` loses those that a tool factory has assigned or changed."""
        wrapper.__annotate__ = lambda wanted: get_annotations(function, format=wanted)

else:
    signature_of = inspect.signature

    def share_annotations(function: Callable[..., Any], wrapper: Any) -> None:
        """`functools.wraps` has done it."""
