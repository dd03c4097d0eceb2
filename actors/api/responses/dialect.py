"""POST /v1/responses."""

from actors.api.dialect import Dialect, Response
from actors.api.inputs.request import ChatRequest
from actors.api.inputs.served_model import ServedModel
from actors.api.openai.errors import error_body
from actors.api.outputs.blocks import BlockStream
from actors.api.responses.request import parse_responses
from actors.api.responses.response import ItemsResponse


def _read(body: bytes, model: ServedModel) -> tuple[ChatRequest, Response]:
    request = parse_responses(body, model.rules)
    chat = request.chat
    blocks = BlockStream(chat, model.tokenizer.tool_format)
    return chat, ItemsResponse(model.name(chat.options.model), request, blocks)


RESPONSES = Dialect("/v1/responses", _read, error_body)
