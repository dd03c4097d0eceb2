"""The APIs that the port speaks."""

from actors.api.anthropic.dialect import MESSAGES
from actors.api.dialect import Dialect
from actors.api.openai.dialect import CHAT, COMPLETIONS
from actors.api.responses.dialect import RESPONSES

DIALECTS = {dialect.path: dialect for dialect in (CHAT, COMPLETIONS, RESPONSES, MESSAGES)}


def dialect_at(path: str) -> Dialect:
    """The API that `path` lies under. Any other path answers as OpenAI does."""
    return next((each for each in DIALECTS.values() if path.startswith(each.path)), CHAT)
