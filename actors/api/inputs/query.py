"""What the pipeline is asked for: one choice of one prompt."""

import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import msgspec

from actors.api.inputs.messages import RequestImage
from actors.api.inputs.reasoning import ThinkBlock
from actors.api.inputs.request import Length, Options
from actors.messages import ImageFile, TokenRules
from npu.batch import SampledToken, Sampling
from npu.models.resolution import Resolution
from npu.multimodal.layout import ImageLayout

# Odd, and so far from small numbers that the choices of neighbouring seeds never meet.
_SEED_STRIDE = 0x9E3779B97F4A7C15


@dataclass(eq=False)
class Prompt:
    """A prompt, and what the stages have found out about it. Its choices share it."""

    # The tokens before, between and after the images.
    runs: list[list[int]]
    param: str  # the field to name in an error about it
    images: list[RequestImage] = field(default_factory=list)
    resolution: Resolution | None = None  # None is the model's own
    has_tools: bool = False
    wants_scores: bool = False
    think_block: ThinkBlock | None = None
    # What its answers must follow, and the field that asked for that.
    grammar: str | None = None
    grammar_param: str | None = None
    token_rules: TokenRules | None = None
    # Raises ApiError for a finished answer that breaks a keyword which the grammar cannot enforce.
    check_answer: Callable[[str], Awaitable[None]] | None = None
    # It shares cached work only with prompts of the same scope.
    cache_scope: str = ""

    # The digest and the layout of each image.
    layouts: list[tuple[str, ImageLayout]] = field(default_factory=list)
    # For each token but the first.
    scores: list[SampledToken] = field(default_factory=list)

    @property
    def length(self) -> int:
        return sum(map(len, self.runs)) + sum(len(layout.tokens) for _, layout in self.layouts)

    @property
    def tokens(self) -> list[int]:
        """The tokens with the images in their places, once those are measured."""
        tokens = list(self.runs[0])
        for (_, layout), run in zip(self.layouts, self.runs[1:], strict=True):
            tokens += [*layout.tokens, *run]
        return tokens

    @property
    def size(self) -> int:
        """About how many bytes it holds."""
        images = sum(len(image.data) for image in self.images)
        return 4 * self.length + images + len(self.grammar or "")

    @property
    def image_files(self) -> list[ImageFile]:
        return [
            ImageFile(each.data, each.framing or self.resolution, each.low_detail)
            for each in self.images
        ]

    @property
    def image_tokens(self) -> int:
        return sum(layout.rows for _, layout in self.layouts)


@dataclass(frozen=True, slots=True)
class Query:
    prompt: Prompt
    # It has its own seed, so a resumed request samples the same tokens on any replica.
    sampling: Sampling
    length: Length
    stop_tokens: tuple[int, ...]
    # A hash of all that an actor sees of the request. A client's retry has the same hash.
    content_hash: bytes
    priority: int = 0  # a lower number is served earlier, as in vLLM


def plan_queries(
    prompts: list[Prompt], options: Options, eos_tokens: tuple[int, ...], spare_seed: int
) -> list[Query]:
    """Makes `n` queries for each prompt, in order. Slow on large images.

    A choice's seed follows from the request's seed and from its place among the `n`. So a prompt
    gets the same answers in a batch as alone, and its first choice is the answer of `n = 1`. A
    request with no seed uses `spare_seed`, and every choice gets a different seed.
    """
    stop_tokens = (*options.stop_tokens, *(() if options.ignore_eos else eos_tokens))
    common = _hash((options.sampling, options.seed, options.length.min_tokens, options.stop_tokens))
    queries: list[Query] = []
    for prompt in prompts:
        images = [
            (hashlib.sha256(each.data).digest(), each.low_detail, each.framing)
            for each in prompt.images
        ]
        asked = prompt.resolution, prompt.wants_scores, prompt.grammar, prompt.cache_scope
        content_hash = _hash((common, prompt.runs, images, asked, prompt.token_rules))
        first_seed = (
            spare_seed + len(queries) * _SEED_STRIDE if options.seed is None else options.seed
        )
        for place in range(options.n):
            seed = (first_seed + place * _SEED_STRIDE) % 2**64
            sampling = msgspec.structs.replace(options.sampling, seed=seed)
            queries.append(
                Query(
                    prompt,
                    sampling,
                    options.length,
                    stop_tokens,
                    content_hash,
                    priority=options.priority,
                )
            )
    return queries


def _hash(content: object) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(content)).digest()
