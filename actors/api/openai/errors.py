"""OpenAI's shape of an error."""

from actors.api.dialect import Json
from actors.api.errors import ApiError


def error_body(error: ApiError) -> Json:
    if error.status == 429:
        kind = "rate_limit_error"
    else:
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {
        "error": {"message": error.message, "type": kind, "code": error.code, "param": error.param}
    }
