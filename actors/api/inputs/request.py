"""A request once its dialect has read and checked it. Nothing here depends on a dialect."""

from dataclasses import dataclass
from typing import Any

from actors.api.inputs.grammar.constraint import Constraint
from actors.api.inputs.messages import Message, RemoteImage, RequestImage
from actors.api.inputs.reasoning import ReasoningOptions
from actors.api.inputs.tools.offer import Tools
from npu.batch import Sampling
from npu.models.resolution import Resolution


@dataclass(frozen=True, slots=True)
class Length:
    """How long an answer may be."""

    min_tokens: int = 0
    # What the client asked for, which has to fit in the context.
    max_tokens: int | None = None
    # Otherwise it gets this many, or as many as fit.
    default_tokens: int | None = None
    param: str = "max_tokens"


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


@dataclass(frozen=True, slots=True)
class DetokenizeRequest:
    model: str | None
    tokens: list[int]


def prompt_param(index: int, count: int) -> str:
    return "prompt" if count == 1 else f"prompt[{index}]"
