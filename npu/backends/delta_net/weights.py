"""What the gated delta net's operator needs besides its input and its state."""

from typing import NamedTuple

from torch import Tensor

from npu.config.cache_spec import RecurrentState

# Added under the root when a query or a key is scaled to unit length.
UNIT_EPS = 1e-6


class DeltaWeights(NamedTuple):
    """One rank's share. The tensors are float32."""

    shape: RecurrentState
    # [key_heads, conv_width, head_channels]. The last tap is for the current token.
    convolution: Tensor
    # [value_heads]: the log of a token's decay is `rate * softplus(its input + bias)`.
    decay_rates: Tensor
    decay_biases: Tensor
    # [value_dim]: the RMSNorm of each head's result.
    norm: Tensor
    eps: float


def by_key_head(shape: RecurrentState, *parts: Tensor) -> list[Tensor]:
    """Views each part of [rows, features] as [rows, key_heads, that head's features]."""
    return [part.view(len(part), shape.key_heads, -1) for part in parts]
