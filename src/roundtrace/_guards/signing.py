"""Whether text added on a copy of a request would break the conversation's next turn."""

import re
from functools import lru_cache

# From 5.1 on, Claude signs each thinking block against all the text before it.
_FIRST_SIGNING_VERSION = (5, 1)
_CLAUDE_VERSION = re.compile(
    r"(?:claude|opus|sonnet|haiku|fable|mythos)[-_ ]?v?(\d{1,2})(?:[-._](\d{1,2}))?(?!\d)"
)


@lru_cache(maxsize=256)
def _claude_version(model: str) -> tuple[int, int] | None:
    match = _CLAUDE_VERSION.search(model.lower())
    return (int(match[1]), int(match[2] or 0)) if match else None


def signs_history(
    request_model: str | None, response_model: str | None, *, thinking: bool | None
) -> bool:
    """`thinking` is True if it was asked for or seen, False if turned off, else None."""
    if thinking is False:
        return False
    names = [name for name in (request_model, response_model) if name]
    versions = [version for name in names if (version := _claude_version(name))]
    if versions:
        return max(versions) >= _FIRST_SIGNING_VERSION
    # An alias or an inference profile hides the model, so assume the worst of one that may think.
    return bool(thinking) or any("application-inference-profile" in name for name in names)
