"""Public test data that lives beside the checkout, and is read in place."""

import json
from functools import cache
from pathlib import Path

import jsonschema
import pytest

SHARED = Path(__file__).parents[3] / "shared"
RECORDINGS, SCHEMAS = SHARED / "recordings", SHARED / "schemas"

needs_schemas = pytest.mark.skipif(not SCHEMAS.is_dir(), reason="../shared/schemas is absent")

_SCHEMA_OF = {
    "gen_ai.input.messages": "input-messages",
    "gen_ai.output.messages": "output-messages",
    "gen_ai.system_instructions": "system-instructions",
    "gen_ai.tool.definitions": "tool-definitions",
}


@cache
def _validator(name):
    return jsonschema.Draft202012Validator(
        json.loads((SCHEMAS / f"gen-ai-{name}.json").read_text())
    )


def validate_content(span):
    for attribute, schema in _SCHEMA_OF.items():
        if attribute in span.attributes:
            _validator(schema).validate(span.attributes[attribute])
