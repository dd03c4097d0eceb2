"""OpenAI's response schemas, which lie with the outside test data."""

import functools
import json

import jsonschema


@functools.cache
def validator(shared_data, name):
    document = json.loads((shared_data / "openai" / "schemas.json").read_bytes())
    return jsonschema.Draft202012Validator({**document, "$ref": f"#/$defs/{name}"})
