"""OpenAI's JSON for a chat completion."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from actors.api.dialect import Json
from actors.api.inputs.query import Prompt
from actors.api.inputs.request import Options
from actors.api.inputs.tokenizer.vocabulary import Vocabulary
from actors.api.openai.response.base import LOWEST_LOGPROB, ChoicesResponse, frozen
from actors.api.outputs.delta import OutputDelta
from actors.api.outputs.message import MessageStream
from actors.api.outputs.tool_calls import ToolCallDelta, ToolCallStream
from actors.messages import Token


@dataclass(slots=True)
class _Choice:
    message: MessageStream
    role_sent: bool = False
    # The tokens whose text is held back because it may be the start of a tool call.
    unsent_draws: list[Token] = field(default_factory=list)
    unsent_tokens: list[int] = field(default_factory=list)


class ChatResponse(ChoicesResponse):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self,
        model: str,
        options: Options,
        vocabulary: Vocabulary,
        tool_calls: Callable[[], ToolCallStream] | None = None,
        *,
        include_reasoning: bool = True,
    ) -> None:
        super().__init__(model, options, vocabulary)
        self._only_text = tool_calls is None and not (options.logprobs or options.return_token_ids)
        self._choices = [
            _Choice(MessageStream(tool_calls and tool_calls(), include_reasoning=include_reasoning))
            for _ in range(options.n)
        ]

    def _whole_choice(self, piece: OutputDelta) -> Json:
        said = self._choices[piece.index].message.push(piece)
        message: Json = {"role": "assistant", "content": said.content, "refusal": None}
        if piece.prompt.think_block is not None:
            message["reasoning"] = said.reasoning or None
        if calls := said.calls:
            message["content"] = said.content or None
            message["tool_calls"] = list(_joined(calls).values())
        fields = {"message": message, **self._token_ids(piece.tokens)}
        return self._choice(piece.index, fields, piece.draws, said.end)

    def _chunk_choice(self, piece: OutputDelta) -> Json | None:
        choice = self._choices[piece.index]
        is_plain = self._only_text and not (piece.reasoning or piece.finish_reason)
        if choice.role_sent and is_plain and piece.text:
            delta: Json = {"content": piece.text}
            return {"index": piece.index, "delta": delta, "logprobs": None, "finish_reason": None}
        said = choice.message.push(piece)
        choice.unsent_draws += piece.draws
        choice.unsent_tokens += piece.tokens
        if not (said.reasoning or said.answer or said.end):
            return None
        # The role comes with the first text, since benchmarks time the first chunk as a token.
        delta = {} if choice.role_sent else {"role": "assistant"}
        if said.reasoning:
            delta["reasoning"] = said.reasoning
        if (content := said.content) or not (said.reasoning or choice.message.has_calls):
            delta["content"] = content
        if calls := said.calls:
            delta["tool_calls"] = [{"index": i, **call} for i, call in _joined(calls).items()]
        draws, choice.unsent_draws, choice.role_sent = choice.unsent_draws, [], True
        fields = {"delta": delta, **self._token_ids(choice.unsent_tokens)}
        choice.unsent_tokens.clear()
        return self._choice(piece.index, fields, draws, said.end)

    def _beside_choices(self, prompt: Prompt) -> Json:
        return self._about_prompt(prompt)

    def _choice(
        self, index: int, said: Json, draws: Sequence[Token], finish_reason: str | None
    ) -> Json:
        logprobs = None
        if self.options.logprobs:
            logprobs = {"content": [frozen(self._draw(draw)) for draw in draws], "refusal": None}
        return {"index": index, **said, "logprobs": logprobs, "finish_reason": finish_reason}

    def _draw(self, draw: Token) -> Json:
        likeliest = [self._logprob(*each) for each in draw.top[: self.options.top_logprobs]]
        return {**self._logprob(draw.token, draw.logprob), "top_logprobs": likeliest}

    def _logprob(self, token: int, logprob: float) -> Json:
        data = self._vocabulary.bytes_of(token)
        return {
            "token": data.decode(errors="replace"),
            "logprob": max(LOWEST_LOGPROB, logprob),
            "bytes": list(data),
        }


def _joined(deltas: Sequence[ToolCallDelta]) -> dict[int, Json]:
    """One entry for each call. Only the one that opens a call has its id and name."""
    by_call: dict[int, list[ToolCallDelta]] = {}
    for delta in deltas:
        by_call.setdefault(delta.index, []).append(delta)
    joined: dict[int, Json] = {}
    for index, parts in by_call.items():
        first, arguments = parts[0], "".join(part.arguments for part in parts)
        if first.id is None:
            joined[index] = {"function": {"arguments": arguments}}
        else:
            function = {"name": first.name, "arguments": arguments}
            joined[index] = {"id": first.id, "type": "function", "function": function}
    return joined
