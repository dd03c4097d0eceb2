"""The language model of every family: a decoder of the parts that a TextSpec names.

Each rank builds its shard alone: some heads, some of the vocabulary, and some of the MLP's width
or some of the experts.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu.backends.base import Backend, Linear
from npu.config.parts.attention import AttentionSpec
from npu.config.parts.block import BlockSpec
from npu.config.parts.delta_net import DeltaNetSpec
from npu.config.parts.experts import ExpertsSpec
from npu.config.parts.manifest import PartSpec
from npu.config.parts.mlp import MlpSpec
from npu.config.spec import ModelSpec, TextSpec
from npu.distributed.shard import Shard
from npu.models.layers import Block, Dense, Part, Transformer
from npu.models.parts.attention import Attention
from npu.models.parts.delta_net import DeltaNet
from npu.models.parts.experts import MixtureOfExperts
from npu.models.parts.mlp import Mlp
from npu.models.parts.reader import Reader
from npu.models.rotary import Rotary
from npu.weights.loader import Checkpoint

# Builds each kind of part from the tensors that it declares.
_PARTS: dict[type[PartSpec], Callable[[Any, Reader, Backend], Part]] = {
    AttentionSpec: Attention.load,
    DeltaNetSpec: DeltaNet.load,
    ExpertsSpec: MixtureOfExperts,
    MlpSpec: Mlp.load,
}


class Decoder:
    def __init__(
        self, spec: ModelSpec, shard: Shard, weights: Checkpoint, backend: Backend
    ) -> None:
        text, prefix = spec.text, weights.prefix(*spec.family.text_prefixes)
        self.text, self.kv_heads = text, len(shard.kv_heads)
        # The dtype of KV and of image embeddings.
        self.dtype: torch.dtype = getattr(torch, spec.dtype)
        self.shard, self._backend = shard, backend
        name = f"{prefix}.embed_tokens"
        table = weights.tensor(f"{name}.weight", text.vocab, text.hidden, rows=shard.vocab)
        blocks = (
            load_block(
                f"layer {i}", parts, shard, text, Reader(weights, f"{prefix}.layers.{i}."), backend
            )
            for i, parts in enumerate(text.blocks)
        )
        self.transformer = Transformer(backend, blocks)
        self.rotary = Rotary(text)

        norm = Reader(weights, f"{prefix}.").norm(text.norm("norm"))
        tied = text.tied_embeddings and "lm_head.weight" not in weights
        if tied and not spec.at_load:
            self._look_up, head = backend.tie(table, len(shard.vocab), text.hidden)
        else:
            self._look_up, name = backend.prepare_look_up(table), name if tied else "lm_head"
            head = weights.projection(name, text.vocab, text.hidden, rows=shard.vocab)
        self.to_logits = Linear((head,), norm)
        self.head = Dense(backend, self.to_logits)

    def embed(self, tokens: Tensor, out: Tensor) -> None:
        """Another rank's tokens get zeros, so the sum over the ranks is the embedding."""
        if self.shard.size == 1:
            self._look_up(tokens, out)
            return
        own = self.shard.vocab
        held = tokens.clamp(own.start, own.stop - 1)
        self._look_up(held - own.start if own.start else held, out)
        out.masked_fill_((held != tokens)[:, None], 0)


def load_block(
    label: str, parts: BlockSpec, shard: Shard, text: TextSpec, read: Reader, backend: Backend
) -> Block:
    """One layer, whose tensors have the reader's prefix."""
    mixer, mlp = (
        _PARTS[type(part)](part.tensors(text, shard), read, backend)
        for part in (parts.mixer, parts.mlp)
    )
    return Block(label, mixer, mlp)
