"""Every operation in plain torch: the definition that other back ends are tested against.

Arithmetic is float32 whatever the dtype, since 16-bit matmuls crawl on most CPUs.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from npu.backends.base import Fusion, HostBackend, Kernel, Norm
from npu.backends.delta_net import reference
from npu.backends.delta_net.weights import DeltaWeights
from npu.config.spec import BLOCK_SIZE
from npu.quantization.matrices import FloatMatrix, Matrix, flatten, unflatten
from npu.runner.attention_metadata import AttentionMetadata
from npu.runner.state_cache import StateMetadata
from npu.weights.store import Tensors


class ReferenceBackend(HostBackend):
    description = "plain torch, float32 arithmetic"

    def pack(self, matrices: Sequence[Matrix], fusion: Fusion) -> Tensors:
        return flatten(
            replace(each, weight=each.weight.float()) if isinstance(each, FloatMatrix) else each
            for each in matrices
        )

    def bind(self, tensors: Tensors, fusion: Fusion) -> Kernel:
        return plain_kernel(unflatten(tensors), fusion)

    def normalize_heads(self, qkv: Tensor, norm: Norm) -> None:
        count, head_dim = norm.weight.shape
        heads = qkv.view(len(qkv), -1, head_dim)[:, :count]
        heads.copy_(functional.rms_norm(heads, [head_dim], eps=norm.eps) * norm.weight)

    def store_kv(
        self, qkv: Tensor, rotary: Tensor | None, pages: Tensor, metadata: AttentionMetadata
    ) -> None:
        _, kv_heads, _, _, head_dim = pages.shape
        heads = qkv.view(len(qkv), -1, head_dim)
        if rotary is not None:
            cos, sin = rotary[:, None].chunk(2, dim=2)
            turned = heads[:, :-kv_heads, : rotary.shape[1]]
            low, high = turned.chunk(2, dim=2)
            turned[:] = torch.cat([low * cos - high * sin, high * cos + low * sin], 2)
        position, _, table = metadata.rows.unbind(1)
        block = metadata.tables[table + position // BLOCK_SIZE]
        kv = torch.unflatten(heads[:, -2 * kv_heads :], 1, (2, kv_heads)).transpose(1, 2)
        pages[block, :, :, position % BLOCK_SIZE] = kv.to(pages.dtype)

    def attend(
        self, qkv: Tensor, pages: Tensor, metadata: AttentionMetadata, out: Tensor
    ) -> Tensor:
        head_dim = pages.shape[-1]
        _, visible, table = metadata.rows.unbind(1)
        starts, counts = (t.tolist() for t in torch.unique_consecutive(table, return_counts=True))
        queries = torch.unflatten(qkv[:, : out.shape[1]], 1, (-1, head_dim))
        by_sequence = (torch.split(rows, counts) for rows in (queries, visible, out))
        for start, query, seen, result in zip(starts, *by_sequence, strict=True):
            length = int(seen.max())
            blocks = metadata.tables[start : start - (-length // BLOCK_SIZE)]
            keys, values = pages[blocks].permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, :length].float()
            mask = torch.arange(length) < seen[:, None]
            attended = functional.scaled_dot_product_attention(
                query.transpose(0, 1)[None], keys[None], values[None], mask, enable_gqa=True
            )
            result.copy_(attended[0].transpose(0, 1).flatten(1))
        return out

    def delta_net(
        self, x: Tensor, weights: DeltaWeights, states: Tensor, metadata: StateMetadata, out: Tensor
    ) -> Tensor:
        return reference.delta_net(x, weights, states, metadata, out)

    def greedy(self, logits: Tensor) -> list[tuple[int, float]]:
        best, tokens = logits.max(dim=1)
        logprobs = -(logits - best[:, None]).exp().sum(dim=1).log()
        logprobs[~logits.isfinite().all(dim=1)] = torch.nan
        return list(zip(tokens.tolist(), logprobs.tolist(), strict=True))


def plain_kernel(matrices: Sequence[Matrix], fusion: Fusion) -> Kernel:
    def kernel(x: Tensor, out: Tensor) -> Tensor:
        x = _normalize(x, fusion.norm) if fusion.norm else x
        y = torch.cat([matrix.multiply(x) for matrix in matrices], dim=1)
        if fusion.activation == "gelu":
            y = functional.gelu(y, approximate="tanh")
        elif fusion.activation == "swiglu":
            gate, up = y.chunk(2, dim=1)
            y = functional.silu(gate) * up
        return out.copy_(out + y if fusion.residual else y)

    return kernel


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    if norm.centres:
        return functional.layer_norm(x, x.shape[1:], norm.weight, norm.bias, norm.eps)
    normed = functional.rms_norm(x, x.shape[1:], norm.weight, norm.eps)
    return normed if norm.bias is None else normed + norm.bias
