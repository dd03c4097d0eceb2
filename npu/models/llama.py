"""Llama, alone or as the language half of a vision-language model."""

import torch
from torch import Tensor

from npu.backends.base import Backend, Linear, Projection
from npu.models.layers import Block, Dense, Transformer
from npu.spec import TextSpec
from npu.weights import Checkpoint


class Llama:
    def __init__(self, text: TextSpec, weights: Checkpoint, backend: Backend, prefix: str) -> None:
        self._table = weights.tensor(f"{prefix}.embed_tokens.weight", text.vocab, text.hidden)
        blocks = (_block(text, weights, backend, prefix, i) for i in range(text.layers))
        self.transformer = Transformer(backend, blocks, text.heads * text.head_dim)

        norm = weights.rms_norm(f"{prefix}.norm", text.hidden, text.norm_eps)
        if text.tied_embeddings and "lm_head.weight" not in weights:
            head = Projection(self._table)
        else:
            head = weights.projection("lm_head", text.vocab, text.hidden)
        self.head = Dense(backend, Linear((head,), norm))

        exponents = torch.arange(0, text.head_dim, 2).float() / text.head_dim
        self._frequencies: Tensor = 1.0 / text.rope_theta**exponents

    def embed(self, tokens: Tensor, out: Tensor) -> None:
        out.copy_(self._table.index_select(0, tokens))

    def rotary(self, positions: Tensor, out: Tensor) -> None:
        angles = positions[:, None] * self._frequencies
        torch.cat([angles.cos(), angles.sin()], dim=1, out=out)


def _block(text: TextSpec, weights: Checkpoint, backend: Backend, prefix: str, i: int) -> Block:
    layer = f"{prefix}.layers.{i}"
    hidden, inner = text.hidden, text.intermediate
    queries, keys = text.heads * text.head_dim, text.kv_heads * text.head_dim

    def attention(name: str, outputs: int, inputs: int = hidden) -> Projection:
        return weights.projection(f"{layer}.self_attn.{name}", outputs, inputs, text.attention_bias)

    def mlp(name: str, outputs: int, inputs: int = hidden) -> Projection:
        return weights.projection(f"{layer}.mlp.{name}", outputs, inputs, text.mlp_bias)

    qkv = Linear(
        (attention("q_proj", queries), attention("k_proj", keys), attention("v_proj", keys)),
        weights.rms_norm(f"{layer}.input_layernorm", hidden, text.norm_eps),
    )
    output = Linear((attention("o_proj", hidden, queries),), residual=True)
    up = Linear(
        (mlp("gate_proj", inner), mlp("up_proj", inner)),
        weights.rms_norm(f"{layer}.post_attention_layernorm", hidden, text.norm_eps),
        activation="swiglu",
    )
    down = Linear((mlp("down_proj", hidden, inner),), residual=True)
    return Block(f"layer {i}", *(Dense(backend, linear) for linear in (qkv, output, up, down)))
