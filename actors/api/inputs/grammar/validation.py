"""Checks a finished answer against the keywords that its grammar could not enforce.

A client's schema can make this run for hours, so only `worker.py` calls it.
"""

import json
from datetime import datetime, time
from decimal import Decimal

from jsonschema import Draft202012Validator, FormatChecker
from jsonschema.exceptions import best_match
from referencing import Registry

from actors.api.errors import ApiError
from actors.api.inputs.grammar.constraint import FinishedAnswer
from actors.api.inputs.grammar.json_schema import CHECKED_FORMATS, prepare, without_dialect

_MAX_REASON_LENGTH = 300

_FORMATS = FormatChecker(CHECKED_FORMATS - {"date-time", "time"})


@_FORMATS.checks("date-time", raises=ValueError)
def _is_date_time(value: object) -> bool:
    return not isinstance(value, str) or datetime.fromisoformat(value.upper()).tzinfo is not None


@_FORMATS.checks("time", raises=ValueError)
def _is_time(value: object) -> bool:
    return not isinstance(value, str) or time.fromisoformat(value.upper()).tzinfo is not None


def validate(answer: FinishedAnswer) -> None:
    """Raises ApiError, naming the keyword and the place in the answer."""
    if not prepare(json.loads(answer.schema)):
        return  # The grammar has enforced all of it.
    # As decimals, 0.3 is a multiple of 0.1, as it is to the grammar.
    schema = without_dialect(json.loads(answer.schema, parse_float=_number))
    # An empty registry keeps the library from fetching a "$ref".
    validator = Draft202012Validator(schema, format_checker=_FORMATS, registry=Registry())
    try:
        error = best_match(validator.iter_errors(json.loads(answer.text, parse_float=_number)))
    except Exception as cause:  # On a malformed schema, the library raises errors of every type.
        message = f"{answer.param} cannot be checked: {str(cause)[:_MAX_REASON_LENGTH]}"
        raise ApiError(400, message, code="invalid_json_schema", param=answer.param) from None
    if error is not None:
        keyword = "propertyNames" if "propertyNames" in error.schema_path else error.validator
        reason = f"at {error.json_path}: {error.message}"[:_MAX_REASON_LENGTH]
        message = f'The answer breaks "{keyword}" of {answer.param}, {reason}'
        raise ApiError(400, message, code="answer_breaks_schema", param=answer.param)


def _number(text: str) -> Decimal | int:
    """To a schema, 2.0 is an integer."""
    number = Decimal(text)
    return int(number) if number == number.to_integral_value() else number
