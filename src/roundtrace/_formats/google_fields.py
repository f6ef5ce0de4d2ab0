"""Gemini's keys are in snake_case in the SDK's models, and in camelCase on the wire."""

import re
from functools import lru_cache
from typing import Any

from roundtrace._base.values import DICTS

from .fields import Fields, view


@lru_cache(maxsize=512)
def _snake(key: object) -> str:
    return re.sub(r"[A-Z]", lambda capital: f"_{capital[0].lower()}", str(key))


def snake_fields(value: Any) -> Fields:
    """Like `view`, with either spelling of a dict's keys read as snake_case."""
    if isinstance(value, DICTS):
        return {_snake(key): item for key, item in value.items()}
    return view(value)


def with_field(value: Any, key: str, new: Any) -> Any:
    """A copy of a dict or an SDK model, with one field replaced."""
    if hasattr(value, "model_copy"):
        return value.model_copy(update={key: new})
    spelled = next((own for own in view(value) if _snake(own) == key), key)
    return {**view(value), spelled: new}
