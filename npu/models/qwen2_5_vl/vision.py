"""The vision half of Qwen2.5-VL: a tower that mostly attends within windows, and a merger.

The tower takes an image of any size whole. Its patches are put in the order of their windows, so
that each window is a sequence of its own to paged attention. A square is the patches that the
merger makes one embedding row of; its patches stay adjacent throughout.
"""

from itertools import groupby, repeat

import torch
from torch import Tensor
from torch.nn import functional

from npu.backends.base import Backend, LazyNorm, Linear, Projection
from npu.config.spec import ModelSpec
from npu.models.layers import Block, Dense, Transformer
from npu.models.parts.attention import Attention
from npu.models.parts.mlp import Mlp
from npu.models.qwen2_5_vl.config import QwenVisionSpec
from npu.models.qwen2_5_vl.patches import BAND, Patches, clamp_overflow
from npu.weights.loader import Checkpoint

_NORM_EPS = 1e-6


class QwenVision:
    def __init__(
        self, spec: ModelSpec, vision: QwenVisionSpec, weights: Checkpoint, backend: Backend
    ) -> None:
        self._vision, self._backend, self._pace = vision, backend, backend.pace
        self._stored = spec.dtype
        self._dtype: torch.dtype = getattr(torch, spec.dtype)
        tower = weights.prefix("model.visual", "visual")
        hidden, patch = vision.hidden, vision.patch_size

        name = f"{tower}.patch_embed.proj"
        filters = weights.convolution(name, hidden, 3, vision.frames, patch, patch)
        self._patches = Dense(backend, Linear((filters,)))
        self._cutter = Patches(vision)

        # Runs of layers, and whether each sees the whole image.
        self._runs: list[tuple[Transformer, bool]] = []
        for full, layers in groupby(range(vision.layers), lambda i: i in vision.full_layers):
            blocks = (_block(vision, weights, backend, tower, i) for i in layers)
            self._runs.append((Transformer(backend, blocks), full))

        merged = hidden * vision.merge**2
        norm = weights.vector(f"{tower}.merger.ln_q.weight", hidden)
        self._norm = backend.hold(norm, backend.dtype)
        first = weights.projection(f"{tower}.merger.mlp.0", merged, merged, bias=True)
        second = weights.projection(f"{tower}.merger.mlp.2", spec.text.hidden, merged, bias=True)
        self._merger = Dense(backend, Linear((first,))), Dense(backend, Linear((second,)))

    def __call__(self, *images: Tensor) -> Tensor:
        """Normalised pixels [3, height, width], in whole squares, to embedding rows.

        A video's frames come as [3 * frames, height, width]. The images go through each layer
        together, end to end.
        """
        vision = self._vision
        square = vision.patch_size * vision.merge
        sizes = [pixels[0].numel() // square**2 for pixels in images]
        backend, head_dim = self._backend, vision.hidden // vision.heads
        x = backend.empty(sum(sizes), vision.merge**2, vision.hidden)
        rotary = torch.empty(sum(sizes), vision.merge**2, head_dim)
        orders, lengths, start = [], [], 0
        for pixels, size in zip(images, sizes, strict=True):
            rows, columns = pixels.shape[1] // square, pixels.shape[2] // square
            order, counts = _by_window(rows, columns, vision.window_size // square)
            own = slice(start, start + size)
            self._embed(pixels, order // columns, order % columns, x[own], rotary[own])
            orders.append(order + start)
            lengths += (counts * vision.merge**2).tolist()
            start += size
        x, rotary = x.flatten(0, 1), backend.upload(rotary.flatten(0, 1))

        whole = backend.bidirectional([size * vision.merge**2 for size in sizes], head_dim)
        windows = backend.bidirectional(lengths, head_dim)
        # A layer's KV is not needed after that layer, so all layers use the same pages.
        pages = backend.scratch_pages(windows, vision.heads, head_dim, self._stored)
        for transformer, full in self._runs:
            transformer(x, repeat(pages), whole if full else windows, rotary)
        return self._merge(x, torch.cat(orders))

    def _embed(
        self, pixels: Tensor, rows: Tensor, columns: Tensor, x: Tensor, rotary: Tensor
    ) -> None:
        """Writes the states and rotations of the patches in the squares at `rows` and `columns`."""
        for start in range(0, len(rows), BAND):
            self._pace.mark("patches")
            band = slice(start, start + BAND)
            patches, places = self._cutter.cut(pixels, rows[band], columns[band])
            self._patches(self._backend.upload(patches).to(x.dtype), x[band].flatten(0, 1))
            rotary[band].flatten(0, 1).copy_(self._cutter.rotations(places))

    def _merge(self, x: Tensor, order: Tensor) -> Tensor:
        """A row for each square, back in reading order."""
        (first, second), hidden = self._merger, self._vision.hidden
        out = x.new_empty(len(order), second.outputs, dtype=self._dtype)
        order = self._backend.upload(order)
        clamp_overflow(x)
        squares = x.view(len(order), -1, hidden)
        for start in range(0, len(order), BAND):
            self._pace.mark("merger")
            band = slice(start, start + BAND)
            merged = functional.rms_norm(squares[band], [hidden], self._norm, _NORM_EPS).flatten(1)
            # The exact GELU, where the back ends' is the tanh form.
            out.index_copy_(0, order[band], second(functional.gelu(first(merged))).to(self._dtype))
        return out


def _by_window(rows: int, columns: int, side: int) -> tuple[Tensor, Tensor]:
    """The squares' indexes, window after window, and how many each window has."""
    window = torch.arange(rows)[:, None] // side * columns + torch.arange(columns) // side
    windows, order = window.flatten().sort(stable=True)
    return order, torch.unique_consecutive(windows, return_counts=True)[1]


def _block(
    vision: QwenVisionSpec, weights: Checkpoint, backend: Backend, tower: str, i: int
) -> Block:
    layer, hidden, inner = f"{tower}.blocks.{i}", vision.hidden, vision.intermediate

    def projection(name: str, outputs: int, inputs: int = hidden) -> Projection:
        return weights.projection(f"{layer}.{name}", outputs, inputs, bias=True)

    def norm(name: str) -> LazyNorm:
        return weights.rms_norm(f"{layer}.{name}", hidden, _NORM_EPS)

    qkv = Linear((projection("attn.qkv", 3 * hidden),), norm("norm1"))
    output = Linear((projection("attn.proj", hidden),), residual=True)
    gated = (projection("mlp.gate_proj", inner), projection("mlp.up_proj", inner))
    up = Linear(gated, norm("norm2"), activation="swiglu")
    down = Linear((projection("mlp.down_proj", hidden, inner),), residual=True)
    return Block(f"vision layer {i}", Attention(backend, qkv, output), Mlp(backend, up, down))
