"""POST /v1/messages."""

from dataclasses import replace

from actors.api.anthropic.errors import error_body
from actors.api.anthropic.request import parse_messages
from actors.api.anthropic.response import MessageResponse
from actors.api.dialect import Dialect, Response
from actors.api.inputs.request import ChatRequest
from actors.api.inputs.served_model import ServedModel
from actors.api.outputs.blocks import BlockStream


def _read(body: bytes, model: ServedModel) -> tuple[ChatRequest, Response]:
    chat = parse_messages(body, model.rules)
    # Reasoning that is omitted still gets its block, for the signature.
    with_reasoning = replace(chat, reasoning=replace(chat.reasoning, include=True))
    blocks = BlockStream(with_reasoning, model.tokenizer.tool_format)
    name, shown = model.name(chat.options.model), chat.reasoning.include
    return chat, MessageResponse(name, chat.options, blocks, shows_thinking=shown)


MESSAGES = Dialect("/v1/messages", _read, error_body, request_id_header="request-id")
