"""POST /v1/messages."""

from actors.api.anthropic.errors import error_body
from actors.api.anthropic.request import parse_messages
from actors.api.anthropic.response import MessageResponse
from actors.api.dialect import Dialect, Response
from actors.api.inputs.request import ChatRequest
from actors.api.inputs.served_model import ServedModel
from actors.api.outputs.blocks import BlockStream


def _read(body: bytes, model: ServedModel) -> tuple[ChatRequest, Response]:
    chat = parse_messages(body, model.rules)
    blocks = BlockStream(chat, model.tokenizer.tool_format)
    return chat, MessageResponse(model.name(chat.options.model), chat.options, blocks)


MESSAGES = Dialect("/v1/messages", _read, error_body, request_id_header="request-id")
