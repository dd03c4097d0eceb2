"""What `doctor --full` and its processes tell each other, as JSON. Free of torch."""

import msgspec

# The last tokens of the random model's vocabulary. The first 256 are the bytes, and each of the
# others is written as its own number, such as <300>.
SPECIAL_TOKENS = ("endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad")


class Limits(msgspec.Struct, frozen=True):
    bytes_per_s: float
    flops_per_s: float


class Answer(msgspec.Struct, frozen=True):
    """One user message, and the server's answer to it."""

    text: str
    # An image file, which comes before the text.
    image: bytes | None
    tokens: list[int]
    logprobs: list[float]
