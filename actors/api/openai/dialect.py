"""POST /v1/chat/completions and POST /v1/completions."""

from actors.api.dialect import Dialect, Response
from actors.api.inputs.request import ChatRequest, CompletionRequest
from actors.api.inputs.served_model import ServedModel
from actors.api.openai.errors import error_body
from actors.api.openai.request.chat import parse_chat
from actors.api.openai.request.completion import parse_completion
from actors.api.openai.response.chat import ChatResponse
from actors.api.openai.response.completion import CompletionResponse
from actors.api.outputs.tool_calls import call_parser


def _read_chat(body: bytes, model: ServedModel) -> tuple[ChatRequest, Response]:
    chat, tokenizer = parse_chat(body, model.rules), model.tokenizer
    return chat, ChatResponse(
        model.name(chat.options.model),
        chat.options,
        tokenizer.vocabulary,
        call_parser(chat.tools, tokenizer.tool_format),
        include_reasoning=chat.reasoning.include,
    )


def _read_completion(body: bytes, model: ServedModel) -> tuple[CompletionRequest, Response]:
    request = parse_completion(body, model.rules)
    name = model.name(request.options.model)
    return request, CompletionResponse(name, request, model.tokenizer.vocabulary)


CHAT = Dialect("/v1/chat/completions", _read_chat, error_body)
COMPLETIONS = Dialect("/v1/completions", _read_completion, error_body)
