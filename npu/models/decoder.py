"""The language model of every family: Llama's decoder, with the variations that a TextSpec names.

Each rank builds its shard alone: some heads, some of the MLP's width and some of the vocabulary.
"""

import torch
from torch import Tensor

from npu.backends.base import Backend, Linear, Norm, Projection
from npu.config.spec import ModelSpec, TextSpec
from npu.distributed.shard import Shard, features
from npu.models.layers import Block, Dense, Transformer
from npu.models.rotary import Rotary
from npu.weights.loader import Checkpoint


class Decoder:
    def __init__(
        self, spec: ModelSpec, shard: Shard, weights: Checkpoint, backend: Backend
    ) -> None:
        text, prefix = spec.text, weights.prefix(*spec.family.text_prefixes)
        self.text, self.kv_heads = text, len(shard.kv_heads)
        # The dtype of KV and of image embeddings.
        self.dtype: torch.dtype = getattr(torch, spec.dtype)
        self._shard, self._backend = shard, backend
        table = f"{prefix}.embed_tokens.weight"
        self._table = backend.place(
            weights.tensor(table, text.vocab, text.hidden, rows=shard.vocab)
        )
        blocks = (_block(text, shard, weights, backend, prefix, i) for i in range(text.layers))
        self.transformer = Transformer(backend, blocks, len(shard.heads) * text.head_dim)
        self.rotary = Rotary(text)

        norm = weights.rms_norm(f"{prefix}.norm", text.hidden, text.norm_eps)
        tied = text.tied_embeddings and "lm_head.weight" not in weights
        if tied and not spec.int8_at_load:
            head = Projection(self._table)
        else:
            name = f"{prefix}.embed_tokens" if tied else "lm_head"
            head = weights.projection(name, text.vocab, text.hidden, rows=shard.vocab)
        self.head = Dense(backend, Linear((head,), norm))

    def embed(self, tokens: Tensor, out: Tensor) -> None:
        """Another rank's tokens get zeros, so the sum over the ranks is the embedding."""
        if self._shard.size == 1:
            self._look_up(tokens, out)
            return
        own = self._shard.vocab
        held = tokens.clamp(own.start, own.stop - 1)
        self._look_up(held - own.start if own.start else held, out)
        out.masked_fill_((held != tokens)[:, None], 0)

    def _look_up(self, rows: Tensor, out: Tensor) -> None:
        if out.dtype == self._table.dtype:
            torch.index_select(self._table, 0, rows, out=out)
        else:
            out.copy_(self._table.index_select(0, rows))


def _block(
    text: TextSpec, shard: Shard, weights: Checkpoint, backend: Backend, prefix: str, i: int
) -> Block:
    layer, hidden, head_dim = f"{prefix}.layers.{i}", text.hidden, text.head_dim

    def norm(name: str, size: int = hidden) -> Norm:
        return weights.rms_norm(f"{layer}.{name}", size, text.norm_eps)

    def to_heads(name: str, total: int, own: range) -> Projection:
        name, rows = f"{layer}.self_attn.{name}", features(own, head_dim)
        return weights.projection(name, total * head_dim, hidden, text.qkv_bias, rows=rows)

    def to_inner(name: str) -> Projection:
        name, rows = f"{layer}.mlp.{name}", shard.intermediate
        return weights.projection(name, text.intermediate, hidden, text.mlp_bias, rows=rows)

    def to_hidden(name: str, total: int, own: range, bias: bool) -> Linear:
        projection = weights.projection(f"{layer}.{name}", hidden, total, bias, columns=own)
        return Linear((projection,), residual=True)

    query = to_heads("q_proj", text.heads, shard.heads)
    key, value = (to_heads(name, text.kv_heads, shard.kv_heads) for name in ("k_proj", "v_proj"))
    qkv = Linear((query, key, value), norm("input_layernorm"))
    attended = features(shard.heads, head_dim)
    output = to_hidden("self_attn.o_proj", text.heads * head_dim, attended, text.output_bias)
    gated = (to_inner("gate_proj"), to_inner("up_proj"))
    up = Linear(gated, norm("post_attention_layernorm"), activation="swiglu")
    down = to_hidden("mlp.down_proj", text.intermediate, shard.intermediate, text.mlp_bias)

    head_norm = None
    if text.qk_norm:
        of_queries = norm("self_attn.q_norm", head_dim).weight.expand(len(shard.heads), -1)
        of_keys = norm("self_attn.k_norm", head_dim).weight.expand(len(shard.kv_heads), -1)
        head_norm = Norm(torch.cat([of_queries, of_keys]), None, text.norm_eps)
    return Block.of(
        f"layer {i}", backend, qkv, output, up, down, head_norm=head_norm, in_place=False
    )
