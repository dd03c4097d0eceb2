"""The gated delta net in plain torch for an accelerator, with a float32 state.

Sequences with few rows go token by token, many of them at once. A longer one goes in blocks of
tokens, each of which is a few matmuls: the form of Yang et al., "Gated Delta Networks" (2024).
"""

from collections.abc import Callable, Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from npu.backends.delta_net.weights import UNIT_EPS, DeltaWeights, by_key_head
from npu.runner.state_cache import StateMetadata

_FEW_ROWS = 8
_BLOCK = 64
# These two bound the memory of the intermediate results, to about 400 MB for 48 value heads.
_SEQUENCES_AT_ONCE = 128
_TOKENS_AT_ONCE = 1024

RmsNorm = Callable[[Tensor, Tensor, float], Tensor]


class _Tokens(NamedTuple):
    """Float32 [sequences, tokens, key_heads, features of that head]."""

    inputs: Tensor
    strengths: Tensor
    log_decays: Tensor


def delta_net(
    x: Tensor, weights: DeltaWeights, states: Tensor, metadata: StateMetadata, rms_norm: RmsNorm
) -> Tensor:
    shape = weights.shape
    *mixed, gates, strengths, decays = x.split(shape.widths, dim=1)
    log_decays = functional.softplus(decays + weights.decay_biases).mul_(weights.decay_rates)
    inputs = torch.cat(by_key_head(shape, *mixed), dim=2).float()
    every = (inputs, *by_key_head(shape, strengths.float().sigmoid(), log_decays))
    results = []
    for rows, length, continues in _pieces(metadata):
        tokens = _Tokens(*(torch.unflatten(each[rows], 0, (-1, length)) for each in every))
        if not continues:
            pages = states.index_select(0, metadata.sources[rows][::length])
        targets = metadata.targets[rows].view(-1, length)
        form = _token_by_token if length <= _FEW_ROWS else _in_blocks
        results.append(form(tokens, weights, pages, states, targets))
    result = results[0] if len(results) == 1 else torch.cat(results)
    normed = rms_norm(result.view(-1, shape.value_dim), weights.norm, weights.eps)
    return normed.view(gates.shape).mul_(functional.silu(gates)).to(x.dtype)


def _pieces(metadata: StateMetadata) -> Iterator[tuple[slice, int, bool]]:
    """Rows to do at once, each sequence's share of them, and whether it goes on from the last."""
    row = 0
    for length, run in groupby(metadata.lengths):
        first, row = row, row + length * len(list(run))
        if length <= _FEW_ROWS:
            for start in range(first, row, most := length * _SEQUENCES_AT_ONCE):
                yield slice(start, min(start + most, row)), length, False
            continue
        cuts = {each + 1 for each in metadata.within if first <= each < row}
        for start in range(first, row, length):
            cuts.update(range(start, start + length, _TOKENS_AT_ONCE))
        for start, stop in pairwise([*sorted(cuts), row]):
            yield slice(start, stop), stop - start, (start - first) % length > 0


def _token_by_token(
    tokens: _Tokens, weights: DeltaWeights, pages: Tensor, states: Tensor, targets: Tensor
) -> Tensor:
    """Updates `pages`, a copy of the sequences' states. Returns [rows, every head's values]."""
    shape, results = weights.shape, []
    matrix = pages.flatten(0, 1)[:, : shape.matrix_floats].unflatten(1, (shape.key_dim, -1))
    by_head = (len(matrix), 1, shape.group, -1)
    for at in range(targets.shape[1]):
        queries_and_keys, values = _convolved(tokens.inputs[:, at : at + 1], weights, pages)
        queries_and_keys = queries_and_keys.reshape(-1, 2, shape.key_dim)
        query, key = queries_and_keys.split(1, dim=1)
        decay = tokens.log_decays[:, at].exp().view(by_head)
        # One pass over the matrix reads it for both, since a read of the new matrix follows.
        read = torch.bmm(queries_and_keys, matrix).unflatten(2, (shape.group, -1)).mul_(decay)
        change = values.reshape(by_head) - read[:, 1:]
        change.mul_(tokens.strengths[:, at].reshape(by_head))
        overlap = (query * key).sum(2, keepdim=True)[..., None]
        results.append(torch.addcmul(read[:, :1], overlap, change).view(len(pages), -1))
        matrix.unflatten(2, (shape.group, -1)).mul_(decay)
        matrix.addcmul_(key.transpose(1, 2), change.flatten(2))
        states.index_copy_(0, targets[:, at], pages)
    return results[0] if len(results) == 1 else torch.stack(results, dim=1).flatten(0, 1)


def _in_blocks(
    tokens: _Tokens, weights: DeltaWeights, pages: Tensor, states: Tensor, targets: Tensor
) -> Tensor:
    """As `_token_by_token`, for one sequence whose state is wanted only after its last token."""
    shape, length = weights.shape, targets.shape[1]

    def blocks(tensor: Tensor, width: int) -> Tensor:
        """[blocks, key_heads, heads of a group, tokens, width]. Padding leaves the state alone."""
        heads = tensor.reshape(length, shape.key_heads, -1, width)
        padded = functional.pad(heads, (0, 0, 0, 0, 0, 0, 0, -length % _BLOCK))
        return torch.unflatten(padded, 0, (-1, _BLOCK)).permute(0, 2, 3, 1, 4)

    queries_and_keys, values = _convolved(tokens.inputs, weights, pages)
    queries, keys = blocks(queries_and_keys, shape.key_dim).split(1, dim=2)
    values, strengths = blocks(values, shape.value_dim), blocks(tokens.strengths, 1)
    # From the block's start to each token, and from each earlier token to each later one.
    log_decays = blocks(tokens.log_decays, 1).cumsum(3)
    decays, between = log_decays.exp(), (log_decays - log_decays.mT).clamp_(max=0).exp_().tril_()
    # A token's change depends on the block's earlier changes: a triangular system.
    solved = _inverse((keys @ keys.mT) * between * strengths) * strengths.mT
    changes, recalls = solved @ values, (solved * decays.mT) @ keys
    keys_at_end = (keys * (log_decays[..., -1:, :] - log_decays).exp()).mT

    stored = pages[0, :, : shape.matrix_floats].unflatten(1, (shape.key_dim, shape.group, -1))
    matrix, before = stored.transpose(1, 2), []
    for block, change in enumerate(changes):
        before.append(matrix)
        change.sub_(recalls[block] @ matrix)
        matrix = (keys_at_end[block] @ change).addcmul_(matrix, decays[block, ..., -1:, :])
    results: Tensor = (queries @ torch.stack(before)).mul_(decays)
    results.add_(((queries @ keys.mT) * between) @ changes)
    stored.copy_(matrix.transpose(1, 2))
    states.index_copy_(0, targets[:, -1], pages)
    return results.permute(0, 3, 1, 2, 4).flatten(0, 1).flatten(1)[:length].contiguous()


def _convolved(inputs: Tensor, weights: DeltaWeights, pages: Tensor) -> tuple[Tensor, Tensor]:
    """Scaled queries and keys as [..., 2, key_dim], and values. It updates the pages' inputs."""
    shape, length = weights.shape, inputs.shape[1]
    history = pages[..., shape.matrix_floats :].unflatten(2, (-1, shape.head_channels))
    window = torch.cat([history.transpose(1, 2), inputs], dim=1)
    history.copy_(window[:, length:].transpose(1, 2))
    first, *taps = weights.convolution.unbind(1)
    total = window[:, :length] * first
    for at, tap in enumerate(taps, 1):
        total.addcmul_(window[:, at : at + length], tap)
    total = functional.silu(total)
    pairs = total[..., : 2 * shape.key_dim].unflatten(3, (2, -1))
    units = pairs * pairs.square().sum(4, keepdim=True).add_(UNIT_EPS).rsqrt_()
    units[..., 0, :].mul_(shape.key_dim**-0.5)
    return units, total[..., 2 * shape.key_dim :]


def _inverse(matrices: Tensor) -> Tensor:
    """The inverse of each matrix's strictly lower triangle plus the identity, by matmuls alone.

    Each round joins the inverses of two neighbouring blocks of the diagonal. That is as stable as
    substitution, which a power series is not when keys repeat.
    """
    index = torch.arange(_BLOCK, device=matrices.device)
    inverse = (index[:, None] == index).float()
    for size in (1 << power for power in range(_BLOCK.bit_length() - 1)):
        block = index // size
        joins = (block[:, None] == block + 1) & (block % 2 == 0)
        inverse = inverse - inverse @ (matrices * joins) @ inverse
    return inverse
