"""The gated delta net one token at a time: the definition that other forms are tested against."""

import torch
from torch import Tensor
from torch.nn import functional

from npu.backends.delta_net.weights import UNIT_EPS, DeltaWeights, by_key_head
from npu.runner.state_cache import StateMetadata


def delta_net(
    x: Tensor, weights: DeltaWeights, states: Tensor, metadata: StateMetadata, out: Tensor
) -> Tensor:
    shape = weights.shape
    heads, key_dim, cut = shape.key_heads, shape.key_dim, shape.matrix_floats
    *mixed, gates, strengths, decays = by_key_head(shape, *x.split(shape.widths, dim=1))
    inputs = torch.cat(mixed, dim=2)
    rates, biases = weights.decay_rates.view(heads, -1), weights.decay_biases.view(heads, -1)
    decays = (rates * functional.softplus(decays + biases)).exp()
    for row, (source, target, offset) in enumerate(metadata.table[:3, :-1].T.tolist()):
        if not offset:
            matrix = states[source, :, :cut].view(heads, key_dim, shape.group, -1)
            history = states[source, :, cut:].view(heads, -1, shape.head_channels)
        window = torch.cat([history, inputs[row, :, None]], dim=1)
        history, convolved = window[:, 1:], functional.silu((window * weights.convolution).sum(1))
        query, key = (_unit(convolved[:, at : at + key_dim]) for at in (0, key_dim))
        value = convolved[:, 2 * key_dim :].view(heads, shape.group, -1)

        matrix = matrix * decays[row, :, None, :, None]
        recalled = torch.einsum("hk,hkgv->hgv", key, matrix)
        change = strengths[row, :, :, None].sigmoid() * (value - recalled)
        matrix = matrix + torch.einsum("hk,hgv->hkgv", key, change)
        result = torch.einsum("hk,hkgv->hgv", query / key_dim**0.5, matrix)

        normed = functional.rms_norm(result, [shape.value_dim], weights.norm, weights.eps)
        out[row] = normed.flatten() * functional.silu(gates[row].flatten())
        if target != len(states) - 1:
            states[target] = torch.cat([matrix.flatten(1), history.flatten(1)], dim=1)
    return out


def _unit(heads: Tensor) -> Tensor:
    return heads * (heads.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt()
