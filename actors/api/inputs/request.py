"""A request once its dialect has read and checked it. Nothing here depends on a dialect."""

from dataclasses import dataclass, field
from typing import Any, Self

from actors.api.inputs.grammar.constraint import Constraint
from actors.api.inputs.messages import Message, RemoteImage, RequestImage
from actors.api.inputs.reasoning import ReasoningOptions
from actors.api.inputs.tools.offer import Tools
from npu.batch import Sampling
from npu.models.resolution import Resolution
from npu.multimodal.video import VideoOptions


@dataclass(frozen=True, slots=True)
class Length:
    """How long an answer may be."""

    min_tokens: int = 0
    # What the client asked for, which has to fit in the context.
    max_tokens: int | None = None
    # Without `max_tokens`, the answer gets this many tokens, or as many as fit.
    default_tokens: int | None = None
    param: str = "max_tokens"


@dataclass(frozen=True, slots=True)
class Truncation:
    """Cuts a prompt that is too long, at its start unless `keeps_start`."""

    # None keeps as many tokens as fit beside the answer.
    tokens: int | None
    keeps_start: bool = False

    def apply(self, prompt: list[int], length: Length, max_len: int) -> list[int]:
        most = self.tokens or max(1, max_len - (length.max_tokens or length.min_tokens or 1))
        return prompt[:most] if self.keeps_start else prompt[-most:]


@dataclass(frozen=True, slots=True)
class Options:
    model: str | None
    n: int
    sampling: Sampling  # each choice gets a seed of its own in this
    seed: int | None
    length: Length
    stop: tuple[str, ...]
    stop_tokens: tuple[int, ...]
    ignore_eos: bool
    include_stop: bool
    skip_special_tokens: bool
    logprobs: bool
    stream: bool
    include_usage: bool
    continuous_usage: bool
    priority: int = 0  # a lower number is served earlier, as in vLLM
    cache_salt: str | None = None
    # How many alternatives to list for each token of the answer, and of the prompt. The engine
    # lists `sampling.top_logprobs` for both, which is the larger.
    top_logprobs: int = 0
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    truncation: Truncation | None = None
    allowed_tokens: tuple[int, ...] | None = None
    bad_words: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class ChatRequest:
    options: Options
    messages: list[Message]
    images: list[RequestImage | RemoteImage]  # one for each image part, in order
    resolution: Resolution | None  # None is the model's own
    tools: Tools | None
    constraint: Constraint | None
    reasoning: ReasoningOptions
    template_variables: dict[str, Any]
    add_generation_prompt: bool
    continue_final_message: bool
    param: str = "messages"  # the field to name in an error about the conversation
    video: VideoOptions = field(default_factory=VideoOptions)


@dataclass(frozen=True, slots=True)
class CompletionRequest:
    options: Options
    # Each is a text, or token ids that the model has.
    prompts: list[str | list[int]]
    add_special_tokens: bool
    echo: bool
    constraint: Constraint | None


@dataclass(frozen=True, slots=True)
class TokenizeRequest:
    model: str | None
    content: str | ChatRequest
    add_special_tokens: bool
    return_token_strs: bool

    @classmethod
    def of_chat(cls, chat: ChatRequest) -> Self:
        return cls(chat.options.model, chat, add_special_tokens=False, return_token_strs=False)


@dataclass(frozen=True, slots=True)
class DetokenizeRequest:
    model: str | None
    tokens: list[int]


def prompt_param(index: int, count: int) -> str:
    return "prompt" if count == 1 else f"prompt[{index}]"
