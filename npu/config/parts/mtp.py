"""Qwen3.5's head for multi-token prediction: one more layer, which guesses a token further on."""

from typing import TYPE_CHECKING, NamedTuple

from npu.config.parts.manifest import Matmul, Matrix, RmsNorm

if TYPE_CHECKING:
    from npu.config.text_spec import TextSpec

PREFIX = "mtp."
LAYER_PREFIX = f"{PREFIX}layers.0."


class MtpTensors(NamedTuple):
    """What the head has besides its layer. Every rank holds all of it."""

    # The two halves of one matrix, whose sum is the layer's input.
    from_embedding: Matmul
    from_hidden: Matmul
    norm: RmsNorm


def mtp_tensors(text: "TextSpec") -> MtpTensors:
    def half(index: int, name: str) -> Matmul:
        columns = range(index * text.hidden, (index + 1) * text.hidden)
        matrix = Matrix("fc", text.hidden, 2 * text.hidden, columns=columns, is_sensitive=True)
        return Matmul((matrix,), text.norm(f"pre_fc_norm_{name}"), residual=True)

    return MtpTensors(half(0, "embedding"), half(1, "hidden"), text.norm("norm"))
