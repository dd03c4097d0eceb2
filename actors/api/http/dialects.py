"""The APIs that the port speaks."""

from actors.api.dialect import Json
from actors.api.errors import ApiError
from actors.api.openai.dialect import CHAT, COMPLETIONS

DIALECTS = {dialect.path: dialect for dialect in (CHAT, COMPLETIONS)}


def error_body_at(path: str, error: ApiError) -> Json:
    """In the shape of the API that `path` lies under. Any other path gets OpenAI's."""
    dialect = next((each for each in DIALECTS.values() if path.startswith(each.path)), CHAT)
    return dialect.error_body(error)
