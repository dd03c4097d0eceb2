"""The vision half of Idefics3 and SmolVLM: a SigLIP tower, a pixel shuffle and a projection."""

from itertools import repeat

import torch
from torch import Tensor
from torch.nn import functional

from npu.backends.base import Backend, Linear, Projection
from npu.config.spec import ModelSpec
from npu.models.idefics3.config import Idefics3VisionSpec
from npu.models.layers import Block, Dense, Transformer
from npu.models.parts.attention import Attention
from npu.models.parts.mlp import Mlp
from npu.weights.loader import Checkpoint

_TOWER = "model.vision_model"


class Idefics3Vision:
    def __init__(
        self, spec: ModelSpec, vision: Idefics3VisionSpec, weights: Checkpoint, backend: Backend
    ) -> None:
        self._vision, self._backend = vision, backend
        hidden, patch = vision.hidden, vision.patch_size
        patches = (vision.image_size // patch) ** 2

        name = f"{_TOWER}.embeddings.patch_embedding"
        convolution = weights.convolution(name, hidden, 3, patch, patch, bias=True)
        self._patches = Dense(backend, Linear((convolution,), residual=True))
        table = weights.tensor(f"{_TOWER}.embeddings.position_embedding.weight", patches, hidden)
        table = table.map("by patch", lambda rows: rows[_position_ids(vision.image_size // patch)])
        self._positions = backend.hold(table, backend.dtype)

        blocks = (_block(vision, weights, backend, i) for i in range(vision.layers))
        self._transformer = Transformer(backend, blocks)
        norm = (weights.vector(f"{_TOWER}.post_layernorm.{n}", hidden) for n in ("weight", "bias"))
        self._norm = [backend.hold(vector, backend.dtype) for vector in norm]
        connector = weights.projection(
            "model.connector.modality_projection.proj", spec.text.hidden, hidden * vision.merge**2
        )
        self._connector = Dense(backend, Linear((connector,)))

        # A layer's KV is not needed after that layer, so all layers use the same pages.
        self._head_dim = hidden // vision.heads
        whole = backend.bidirectional([patches], self._head_dim)
        self._pages = backend.scratch_pages(whole, vision.heads, self._head_dim, spec.dtype)

    def __call__(self, *tiles: Tensor) -> Tensor:
        """Embeds the tiles one by one, since a single tile keeps a card busy."""
        rows = [self._embed(tile) for tile in tiles]
        return rows[0] if len(rows) == 1 else torch.cat(rows)

    def _embed(self, tile: Tensor) -> Tensor:
        """Normalised pixels [3, edge, edge] to embedding rows. Only warm-up passes a small tile."""
        patch, merge, backend = self._vision.patch_size, self._vision.merge, self._backend
        side = tile.shape[1] // patch
        patches = tile.reshape(3, side, patch, side, patch).permute(1, 3, 0, 2, 4)
        x = self._positions[: side**2].clone()
        self._patches(backend.upload(patches.reshape(side**2, -1).contiguous()).to(x.dtype), x)
        self._transformer(x, repeat(self._pages), backend.bidirectional([len(x)], self._head_dim))
        weight, bias = self._norm
        x = functional.layer_norm(x, x.shape[1:], weight, bias, self._vision.norm_eps)
        squares = x.view(side // merge, merge, side // merge, -1).transpose(1, 2)
        return self._connector(squares.reshape((side // merge) ** 2, -1))


def _position_ids(side: int) -> Tensor:
    """transformers buckets float32 fractions, which is not the identity for every `side`."""
    fractions = torch.arange(side).float() * (1.0 / torch.tensor(side))
    buckets = torch.bucketize(fractions, torch.arange(1 / side, 1.0, 1 / side), right=True)
    return (buckets[:, None] * side + buckets).flatten()


def _block(vision: Idefics3VisionSpec, weights: Checkpoint, backend: Backend, i: int) -> Block:
    layer = f"{_TOWER}.encoder.layers.{i}"
    hidden, inner = vision.hidden, vision.intermediate

    def projection(name: str, outputs: int = hidden, inputs: int = hidden) -> Projection:
        return weights.projection(f"{layer}.{name}", outputs, inputs, bias=True)

    qkv = Linear(
        tuple(projection(f"self_attn.{part}_proj") for part in "qkv"),
        weights.layer_norm(f"{layer}.layer_norm1", hidden, vision.norm_eps),
    )
    output = Linear((projection("self_attn.out_proj"),), residual=True)
    up = Linear(
        (projection("mlp.fc1", inner),),
        weights.layer_norm(f"{layer}.layer_norm2", hidden, vision.norm_eps),
        activation="gelu",
    )
    down = Linear((projection("mlp.fc2", hidden, inner),), residual=True)
    return Block(f"vision layer {i}", Attention(backend, qkv, output), Mlp(backend, up, down))
