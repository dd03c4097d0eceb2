"""A layer's two parts, and the kinds that each may be."""

import msgspec

from npu.config.parts.attention import AttentionSpec
from npu.config.parts.delta_net import DeltaNetSpec
from npu.config.parts.experts import ExpertsSpec
from npu.config.parts.mlp import MlpSpec


class BlockSpec(msgspec.Struct, frozen=True):
    # Mixes a token with those before it, which it remembers in the cache that it declares.
    mixer: AttentionSpec | DeltaNetSpec = AttentionSpec()
    # Transforms each token alone.
    mlp: MlpSpec | ExpertsSpec = MlpSpec()
