"""The head for multi-token prediction, as a decoder of one layer.

Its input is a token, and the hidden state from which that token was drawn. The embedding table and
the projection to logits are the model's own.
"""

import torch
from msgspec.structs import replace
from torch import Tensor

from npu.backends.base import Backend, Linear
from npu.config.parts.mtp import LAYER_PREFIX, PREFIX, mtp_tensors
from npu.config.spec import ModelError
from npu.models.decoder import Decoder, load_block
from npu.models.layers import Dense, Transformer
from npu.models.parts.reader import Reader
from npu.weights.loader import Checkpoint


class MtpHead(Decoder):
    def __init__(self, model: Decoder, weights: Checkpoint, backend: Backend) -> None:
        text, read = model.text, Reader(weights, PREFIX)
        assert text.mtp is not None
        tensors = mtp_tensors(text)
        if f"{PREFIX}{tensors.norm.name}.weight" not in weights:
            raise ModelError(
                f'speculation.method is "mtp", but the checkpoint has no {PREFIX}* tensors, which '
                'trainers and quantizers often leave out; use "ngram", or a checkpoint with them'
            )
        self.text = replace(text, layers=1, blocks=(text.mtp,), mtp=None, deepstack_layers=0)
        self.kv_heads, self.dtype, self.shard = model.kv_heads, model.dtype, model.shard
        self.rotary, self._look_up = model.rotary, model._look_up
        layer = Reader(weights, LAYER_PREFIX)
        block = load_block("the MTP head", text.mtp, model.shard, text, layer, backend)
        self.transformer = Transformer(backend, [block])
        self._from_embedding = Dense(backend, read.linear(tensors.from_embedding))
        self._from_hidden = Dense(backend, read.linear(tensors.from_hidden))
        norm = read.norm(tensors.norm)
        self.head = Dense(backend, Linear(model.to_logits.projections, norm))
        # The head reads a hidden state after its final norm, and norms it again. That makes the
        # first norm's scale irrelevant, so only its weight is applied.
        assert model.to_logits.norm is not None
        self.model_norm = backend.hold_norm(model.to_logits.norm).weight
        self.own_norm = backend.hold_norm(norm).weight

    def join(self, embeddings: Tensor, hidden: Tensor) -> Tensor:
        """The layer's input. `hidden` has been multiplied by its final norm's weight."""
        joined = self._from_embedding(embeddings, torch.zeros_like(embeddings))
        return self._from_hidden(hidden, joined)
