"""OpenAI's JSON for a text completion."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from actors.api.dialect import Json
from actors.api.inputs.request import CompletionRequest
from actors.api.inputs.tokenizer.vocabulary import Vocabulary
from actors.api.openai.response.base import LOWEST_LOGPROB, ChoicesResponse, frozen
from actors.api.outputs.delta import OutputDelta
from actors.api.outputs.text_stream import TextStream
from actors.messages import Token
from npu.batch import SampledToken


@dataclass(slots=True)
class _Logprobs:
    tokens: list[str] = field(default_factory=list)
    token_logprobs: list[float | None] = field(default_factory=list)
    top_logprobs: list[object] = field(default_factory=list)
    text_offset: list[int] = field(default_factory=list)

    def copy(self) -> "_Logprobs":
        return _Logprobs(
            [*self.tokens], [*self.token_logprobs], [*self.top_logprobs], [*self.text_offset]
        )


@dataclass(slots=True)
class _Cursor:
    """Where in a choice's text its next token begins."""

    text: TextStream
    offset: int = 0

    def step_over(self, token: int) -> int:
        start = self.offset
        self.offset += len(self.text.push(token))
        return start


class CompletionResponse(ChoicesResponse):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: str, request: CompletionRequest, vocabulary: Vocabulary) -> None:
        super().__init__(model, request.options, vocabulary)
        self._request = request
        self._cursors: dict[int, _Cursor] = {}  # of the choices that have begun
        # The index of the prompt that was echoed last, and its echo, which its choices share.
        self._echoed: tuple[int, str, _Logprobs | None] = (-1, "", None)

    def cost(self, piece: OutputDelta) -> int:
        repeats_prompt = self._request.echo or self.options.return_token_ids
        tokens = piece.prompt.length if repeats_prompt and piece.index not in self._cursors else 0
        return super().cost(piece) + tokens * (1 + self.options.top_logprobs)

    def _whole_choice(self, piece: OutputDelta) -> Json:
        logprobs = _Logprobs() if self.options.logprobs else None
        echo, fields = "", self._token_ids(piece.tokens)
        if piece.index not in self._cursors:
            fields |= self._about_prompt(piece.prompt)
            if self._request.echo:
                if self._echoed[0] != (prompt := piece.index // self.options.n):
                    self._echoed = prompt, self._echo(piece, logprobs), logprobs
                _, echo, logprobs = self._echoed
                logprobs = logprobs and logprobs.copy()
            skip = self.options.skip_special_tokens
            text = TextStream(self._vocabulary, skip_special_tokens=skip, continues=True)
            self._cursors[piece.index] = _Cursor(text, len(echo))
        if logprobs is not None:
            self._add(logprobs, piece.draws, self._cursors[piece.index])
        return {
            "index": piece.index,
            "text": echo + piece.text,
            "logprobs": logprobs,
            "finish_reason": piece.finish_reason,
            **fields,
        }

    _chunk_choice = _whole_choice

    def _echo(self, piece: OutputDelta, logprobs: _Logprobs | None) -> str:
        sent = self._request.prompts[piece.index // self.options.n]
        [tokens] = piece.prompt.runs
        is_as_sent = isinstance(sent, str) and self.options.truncation is None
        text = str(sent) if is_as_sent else self._vocabulary.decode(tokens)
        if logprobs is not None:
            cursor = _Cursor(TextStream(self._vocabulary, skip_special_tokens=False))
            first = self._spelling(tokens[0])
            # A BOS that the tokenizer has added takes no space in the text.
            if self._vocabulary.is_text(tokens[0]) or text.startswith(first):
                cursor.step_over(tokens[0])
            # Nothing comes before the first token, so it has no probability.
            logprobs.tokens.append(first)
            logprobs.token_logprobs.append(None)
            logprobs.top_logprobs.append(None)
            logprobs.text_offset.append(0)
            self._add(logprobs, piece.prompt.scores, cursor)
        return text

    def _add(
        self, logprobs: _Logprobs, draws: Iterable[SampledToken | Token], cursor: _Cursor
    ) -> None:
        for draw in draws:
            likeliest: dict[str, float] = {}
            for token, logprob in (
                *draw.top[: self.options.top_logprobs],
                (draw.token, draw.logprob),
            ):
                likeliest.setdefault(self._spelling(token), max(LOWEST_LOGPROB, logprob))
            logprobs.tokens.append(self._spelling(draw.token))
            logprobs.token_logprobs.append(max(LOWEST_LOGPROB, draw.logprob))
            logprobs.top_logprobs.append(frozen(likeliest))
            logprobs.text_offset.append(cursor.step_over(draw.token))

    def _spelling(self, token: int) -> str:
        """A token's spelling. Spellings are keys, so partial characters must not all be U+FFFD."""
        data = self._vocabulary.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
