"""Anthropic's shape of an error, with Vigil's code and param beside the message."""

from actors.api.dialect import Json
from actors.api.errors import ApiError

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


def error_body(error: ApiError) -> Json:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = error.message
    if error.code == "context_length_exceeded":
        message = f"prompt is too long. {message}"  # agents compact their history on this phrase
    told = {"type": kind, "message": message, "code": error.code, "param": error.param}
    return {"type": "error", "error": told}
