"""Whether a tool failed, judged from its result alone. When in doubt, the answer is None."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

# These bound the work, so that a huge result costs no more than a large one.
_EDGE, _MAX_JSON, _MAX_REPR, _MAX_FIELDS, _MAX_PARTS, _MAX_VALUES = 300, 20_000, 1_000, 32, 8, 24

_CODE_KEYS = ("exitcode", "returncode", "exitstatus")
_WRAPPER_KEYS = ("metadata", "outcome", "output", "result", "response", "json", "content", "text")
# An object with any other key is a record of its own, such as a failed job that a poll reports.
_ENVELOPE_KEYS = {"type", "status", "name", "id", "annotations", "meta", *_WRAPPER_KEYS}

# A code counts only as a tag or as a line of its own, because prose about exit codes has them too.
_EXIT_CODE = re.compile(
    r"\n(?:\[|<|error: )?(?:(?:the )?(?:command|process|script) [a-z ]{0,30}?\(?)?"
    r"(?:(?:exit|return)[ _-]?(?:code|status)|exited with(?: exit)? (?:code|status))"
    r"[:=> ]{1,3}(-?\d{1,10})(?:</| \(execution |[.)\]\r ]{0,3}\n|\.?[)\]])"
)
_FIRST_WORDS = re.compile(
    # A harness may put its own label, or an emoji, before the tool's words.
    r"(?:observation:|\[[^\n]{1,150}\] result:|(?:command|tool) \S{1,64} returned:)?"
    r"[\s*\u274c\u26a0\ufe0f]{0,6}(?:"
    r"(?:(?:tool|mcp|api|http|execution|unexpected|internal|validation|fatal)[ _]){0,2}"
    r"(?:error|exception)(?: -?\d{3,5})?(?:\*{0,2}[:!](?! ?(?:0|none|null|false)\s*(?:\n|$))|\.?$)"
    r"|\[error\]|<(?:tool_use_|tool_)?error>(?!\s*</)|(?:fatal|failure|not run): "
    r"|error (?:while|when|during|occurred|(?:execut|invok|call|runn|read|writ|fetch|pars)ing)\b"
    r"|(?:an?|i encountered an) (?:unexpected )?(?:error|exception) (?:has )?(?:occurred|while)\b"
    r"|encountered error: |traceback \(most recent call last\)|(?:failed|unable) to [a-z]"
    r"|(?-i:(?:[a-z_]{1,30}\.){0,4}[A-Z]\w{0,40}(?:Error|Exception))(?:: |\(['\"])"
    r"|(?:the )?(?:tool|command|code|request|execution)(?: call| execution| '[^'\n]{1,80}')? "
    r"(?:failed|timed out|not found)(?:[:.!]|$| (?:with|after|at|due)\b)"
    r"|unknown tool(?: name)?: |\d{1,4} validation errors?(?::| for )"
    r"|(?:http(?:/[\d.]{1,3})? [45]\d\d\b|[45]\d\d (?:client|server) error: )"
    r"|(?:/bin/)?(?:ba|z)?sh: [^\n]{1,100}(?:not found|permission denied|no such file)"
    r"|your proposed edit has introduced new syntax error|no replacement was performed)",
    re.IGNORECASE,
)
# These find a verdict in an object that is too long to parse.
_FIELD = (
    r"""["'](is_?error|success|ok|error|exit_?code|return_?code)["']: ?"""
    r"""(?:(true|false|-?\d{1,10})(?=[,}\s])|["'][^"']{5})"""
)
_FIRST_FIELD = re.compile(r"\s*\{\s*" + _FIELD, re.IGNORECASE)
_LAST_FIELD = re.compile(_FIELD + r"""(?:, ?"duration\w*": ?[\d.]+\})?\s*\}\s*$""", re.IGNORECASE)
_PLAIN_REPR = re.compile(
    r"""(?:'(?:[^'\\]|\\[\\'nrtx])*+'|"(?:[^"\\]|\\[\\nrtx])*+"|\b(?:True|False|None)"""
    r"|[-\d\s.,:{}\[\]])*+"
)
_PYDANTIC_AI_RETRY = "\n\nFix the errors and try again."


def has_failed(output: Any) -> bool | None:
    """True if the result says that the tool failed, False if it states success, or else None."""
    try:
        return _judge(output, iter(range(_MAX_VALUES)))
    except Exception:  # A result may be any object, and a guard must never break the agent.
        return None


def _judge(value: Any, allowance: Iterator[int]) -> bool | None:
    if next(allowance, None) is None:
        return None
    if isinstance(value, str):
        return _judge_text(value, allowance)
    if isinstance(value, Mapping):
        return _judge_object(value, allowance)
    if not isinstance(value, list | tuple):
        return None
    # Only parts and shell outputs speak for the call. The rows of a query or a log do not.
    parts = [part for part in value[:_MAX_PARTS] if isinstance(part, Mapping)]
    if commands := [_judge(part, allowance) for part in parts if "stdout" in part]:
        return True if True in commands else None if None in commands else False
    for part in parts:
        if part.get("type") in ("text", "input_text") or "json" in part or "text" in part:
            return _judge(part, allowance)
    return None


def _judge_object(value: Mapping[Any, Any], allowance: Iterator[int]) -> bool | None:
    fields = {
        key[:20].lower().replace("_", "").replace(" ", ""): item
        for key, item in islice(value.items(), _MAX_FIELDS)
        if isinstance(key, str)
    }
    for key in _CODE_KEYS:
        if type(code := fields.get(key)) is int:
            return code != 0
    for key, failure in (("iserror", True), ("success", False), ("ok", False)):
        if isinstance(flag := fields.get(key), bool):
            return flag is failure
    error = fields.get("error") or fields.get("errormessage")
    # A number under "error" is a measurement or a count.
    if error is True or (error and isinstance(error, str | Mapping)):
        return None if error in ("none", "None", "null", "ok", "0") else True
    if (errors := fields.get("errors")) and isinstance(errors, list) and not fields.get("data"):
        return True if fields.keys() <= {"errors", "data", "message", "extensions"} else None
    status = fields.get("statuscode", fields.get("status"))
    if status in ("error", "ERROR") or (type(status) is int and 400 <= status < 600):
        return True
    if status in ("failed", "failure") and fields.keys() <= {"status", "message", "reason"}:
        return True
    if fields.get("type") in ("error", "timeout") and fields.keys() <= {"type", "message"}:
        return True
    if "stdout" in fields or fields.keys() <= _ENVELOPE_KEYS:
        for key in _WRAPPER_KEYS:
            if key in fields and (verdict := _judge(fields[key], allowance)) is not None:
                return verdict
    return False if status in ("success", "ok") else None


def _judge_text(text: str, allowance: Iterator[int]) -> bool | None:
    head = text[:_EDGE].lstrip()
    if head.startswith(("{", "[{")) and (parsed := _parse(text)) is not None:
        return _judge(parsed, allowance)
    # Half a line must not pass for a whole one, so a mark stands where the text was cut.
    edges = text if len(text) <= 2 * _EDGE else f"{head}~\n~{text[-_EDGE:]}"
    edges = f"\n{edges.lower()}\n"
    if ("exit" in edges or "return" in edges) and (stated := _EXIT_CODE.search(edges)):
        return int(stated[1]) != 0
    return True if _FIRST_WORDS.match(head) or text.endswith(_PYDANTIC_AI_RETRY) else None


def _parse(text: str) -> Any:
    """The value of a JSON text or a Python repr. Of a long one, only a verdict at either end."""
    with suppress(ValueError, SyntaxError, TypeError):
        if not text.startswith(("{'", "[{'")):
            if len(text) <= _MAX_JSON:
                return json.loads(text)
        # Python's parser is slow, and warns on stderr about odd escapes and numbers.
        elif len(text) <= _MAX_REPR and _PLAIN_REPR.fullmatch(text):
            return ast.literal_eval(text)
    if field := _FIRST_FIELD.match(text[:_EDGE]) or _LAST_FIELD.search(text[-60:]):
        return {field[1]: json.loads(field[2].lower()) if field[2] else "cut short"}
    return None
