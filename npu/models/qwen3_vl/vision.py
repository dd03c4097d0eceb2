"""The vision half of Qwen3-VL: a tower that attends over a whole image, and its mergers.

A square is the patches that a merger makes one embedding row of, and they stay adjacent
throughout. An output row is the last merger's result, followed by those of DeepStack's mergers.
"""

import math
from itertools import pairwise, repeat

import torch
from torch import Tensor
from torch.nn import functional

from npu.backends.base import Backend, LazyNorm, Linear, Projection
from npu.config.spec import ModelSpec
from npu.models.layers import Block, Dense, Transformer
from npu.models.parts.attention import Attention
from npu.models.parts.mlp import Mlp
from npu.models.qwen2_5_vl.patches import BAND, Patches, clamp_overflow
from npu.models.qwen3_vl.config import Qwen3VisionSpec
from npu.weights.loader import Checkpoint

_NORM_EPS = 1e-6


class Qwen3Vision:
    def __init__(
        self, spec: ModelSpec, vision: Qwen3VisionSpec, weights: Checkpoint, backend: Backend
    ) -> None:
        self._vision, self._backend = vision, backend
        self._stored, self._text_hidden = spec.dtype, spec.text.hidden
        tower = weights.prefix("model.visual", "visual")
        hidden, patch = vision.hidden, vision.patch_size

        name = f"{tower}.patch_embed.proj"
        convolution = weights.convolution(name, hidden, 3, vision.frames, patch, patch, bias=True)
        self._convolution = Dense(backend, Linear((convolution,), residual=True))
        self._patches = Patches(vision)
        table = weights.tensor(f"{tower}.pos_embed.weight", vision.positions, hidden)
        self._positions = backend.hold(table)

        # Runs of layers, each with the merger that follows it. The last run may be empty.
        ends = [0, *(layer + 1 for layer in vision.deepstack), vision.layers]
        self._runs: list[tuple[Transformer | None, _Merger]] = []
        for index, (start, end) in enumerate(pairwise(ends)):
            blocks = [_block(vision, weights, backend, tower, i) for i in range(start, end)]
            is_deep = index < len(vision.deepstack)
            name = f"{tower}.deepstack_merger_list.{index}" if is_deep else f"{tower}.merger"
            merger = _Merger(spec, vision, weights, backend, name, norms_squares=is_deep)
            self._runs.append((Transformer(backend, blocks) if blocks else None, merger))

    def __call__(self, *images: Tensor) -> Tensor:
        """Normalised pixels [3, height, width], in whole squares, to embedding rows.

        A video's frames come as [3 * frames, height, width]. The images go through each layer
        together, end to end.
        """
        vision, backend = self._vision, self._backend
        lengths = [pixels[0].numel() // vision.patch_size**2 for pixels in images]
        head_dim = vision.hidden // vision.heads
        x, rotary = backend.empty(sum(lengths), vision.hidden), torch.empty(sum(lengths), head_dim)
        for each in zip(images, x.split(lengths), rotary.split(lengths), strict=True):
            self._embed(*each)
        rotary, whole = backend.upload(rotary), backend.bidirectional(lengths, head_dim)
        # A layer's KV is not needed after that layer, so all layers use the same pages.
        pages = backend.scratch_pages(whole, vision.heads, head_dim, self._stored)
        shape = len(x) // vision.merge**2, len(self._runs), self._text_hidden
        out = x.new_empty(shape, dtype=getattr(torch, self._stored))
        for index, (transformer, merger) in enumerate(self._runs, 1):
            if transformer is not None:
                transformer(x, repeat(pages), whole, rotary)
            merger(x, out[:, index % len(self._runs)])
        return out.flatten(1)

    def _embed(self, pixels: Tensor, x: Tensor, rotary: Tensor) -> None:
        """Writes the states and rotations of one image's patches."""
        backend, merge = self._backend, self._vision.merge
        high, wide = (side // self._vision.patch_size for side in pixels.shape[1:])
        for start in range(0, len(x), BAND * merge**2):
            backend.pace.mark("patches")
            band = slice(start, start + BAND * merge**2)
            squares = torch.arange(len(x[band]) // merge**2) + start // merge**2
            patches, places = self._patches.cut(pixels, *_divide(squares, wide // merge))
            rotary[band] = self._patches.rotations(places)
            taps, shares = _bilinear(places, high, wide, math.isqrt(self._vision.positions))
            corners = self._positions.index_select(0, backend.upload(taps.flatten()))
            x[band] = (corners.view(*taps.shape, -1) * backend.upload(shares[..., None])).sum(1)
            self._convolution(backend.upload(patches).to(x.dtype), x[band])


class _Merger:
    """Makes a row of each square. It normalizes either whole squares or single patches."""

    def __init__(
        self,
        spec: ModelSpec,
        vision: Qwen3VisionSpec,
        weights: Checkpoint,
        backend: Backend,
        name: str,
        *,
        norms_squares: bool,
    ) -> None:
        self._pace, merged = backend.pace, vision.hidden * vision.merge**2
        size = merged if norms_squares else vision.hidden
        norm = (weights.vector(f"{name}.norm.{part}", size) for part in ("weight", "bias"))
        self._norm = [backend.hold(vector, backend.dtype) for vector in norm]
        first = weights.projection(f"{name}.linear_fc1", merged, merged, bias=True)
        second = weights.projection(f"{name}.linear_fc2", spec.text.hidden, merged, bias=True)
        self._first = Dense(backend, Linear((first,)))
        self._second = Dense(backend, Linear((second,)))

    def __call__(self, x: Tensor, out: Tensor) -> None:
        clamp_overflow(x)
        (weight, bias), squares = self._norm, x.view(len(out), -1)
        for start in range(0, len(out), BAND):
            self._pace.mark("merger")
            band = squares[start : start + BAND]
            normed = functional.layer_norm(
                band.view(-1, len(weight)), weight.shape, weight, bias, _NORM_EPS
            )
            # The exact GELU, where the back ends' is the tanh form.
            inner = functional.gelu(self._first(normed.view(band.shape)))
            out[start : start + BAND] = self._second(inner)


def _divide(indexes: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    return indexes // columns, indexes % columns


def _bilinear(places: Tensor, high: int, wide: int, side: int) -> tuple[Tensor, Tensor]:
    """The four rows of the position table around each patch, and the share of each.

    The table's corners lie on the corner patches of an image of `high` by `wide` patches.
    """
    at = places * (side - 1) / torch.tensor([max(high - 1, 1), max(wide - 1, 1)])
    before = at.long()
    rows, columns = torch.stack([before, (before + 1).clamp(max=side - 1)], 2).unbind(1)
    down, across = torch.stack([1 - (at - before), at - before], 2).unbind(1)
    taps = rows[:, :, None] * side + columns[:, None]
    return taps.flatten(1), (down[:, :, None] * across[:, None]).flatten(1)


def _block(
    vision: Qwen3VisionSpec, weights: Checkpoint, backend: Backend, tower: str, i: int
) -> Block:
    layer, hidden, inner = f"{tower}.blocks.{i}", vision.hidden, vision.intermediate

    def projection(name: str, outputs: int, inputs: int = hidden) -> Projection:
        return weights.projection(f"{layer}.{name}", outputs, inputs, bias=True)

    def norm(name: str) -> LazyNorm:
        return weights.layer_norm(f"{layer}.{name}", hidden, _NORM_EPS)

    qkv = Linear((projection("attn.qkv", 3 * hidden),), norm("norm1"))
    output = Linear((projection("attn.proj", hidden),), residual=True)
    up = Linear((projection("mlp.linear_fc1", inner),), norm("norm2"), activation="gelu")
    down = Linear((projection("mlp.linear_fc2", hidden, inner),), residual=True)
    return Block(f"vision layer {i}", Attention(backend, qkv, output), Mlp(backend, up, down))
