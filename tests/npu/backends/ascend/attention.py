"""Stand-ins for attention and the KV write, with the limits of an Atlas A2 (the 910B).

Where the vendor's documents disagree, the narrowest reading holds.
"""

import functools
from itertools import pairwise

import torch

from tests.npu.backends.ascend.limits import HALVES, require

BLOCK = 128


def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    atten_mask,
    actual_seq_lengths,
    actual_seq_lengths_kv,
    block_table,
    num_heads,
    scale,
    input_layout,
    num_key_value_heads,
    sparse_mode,
    block_size,
):
    if input_layout == "BSH":
        require(query.ndim == 3 and block_table is not None, "BSH is [batch, rows, width], paged")
        require(actual_seq_lengths is None, "in BSH every sequence has all of its rows")
        require(query.shape[2] % num_heads == 0, "in BSH the width is whole heads")
        (batch, rows, _), form = query.shape, query.shape
        require(rows > 1 or atten_mask is None, "one row takes no mask")
        require(rows == 1 or sparse_mode == 3, "several rows are causal")
        query = query.reshape(batch * rows, num_heads, -1)
        actual_seq_lengths = list(range(rows, batch * rows + 1, rows))
    else:
        require(input_layout == "TND", "the layout is TND or BSH")
        form = query.shape
    require(query.ndim == key.ndim == 3 and key.shape == value.shape, "q, k and v have rank 3")
    require(query.dtype in HALVES, "the query is fp16 or bf16")
    require(query.dtype == key.dtype == value.dtype, "q, k and v have one dtype")
    # The operator makes each input contiguous, which for these would be a copy of the whole cache.
    require(key.is_contiguous() and value.is_contiguous(), "k and v are contiguous")
    (tokens, heads, dim), kv_heads = query.shape, num_key_value_heads or num_heads
    require(tokens > 0, "the query is not empty")
    is_wide = input_layout == "BSH" and dim == 256  # its documents allow up to 512 in this layout
    require(dim in (64, 128, 192) or is_wide, "the head dim is 64, 128 or 192")
    require(heads == num_heads, "num_heads is the query's")
    require(kv_heads * dim <= 65535, "the KV heads are at most 65535 wide")
    require(heads <= 256, "at most 256 query heads")
    require(heads % kv_heads == 0 and heads // kv_heads <= 64, "a whole group of at most 64 heads")
    require(block_size == BLOCK, "the block size is 128")
    require(sparse_mode in (0, 3), "the sparse mode is 0 or 3")
    if sparse_mode == 3:
        require(_is_the_fixed_mask(atten_mask), "the mask is int8 2048x2048, 1 above the diagonal")
    else:
        require(atten_mask is None, "sparse mode 0 takes no mask")
    queries = _cut(query, actual_seq_lengths)
    require(len(queries) <= 4096, "at most 4096 sequences")
    require(len(actual_seq_lengths_kv or ()) == len(queries), "a KV length for each sequence")

    if block_table is None:
        require(key.shape[1:] == (kv_heads, dim), "keys are [tokens, KV heads, head dim]")
        keys, values = (_cut(each, actual_seq_lengths_kv) for each in (key, value))
    else:
        require(key.shape[1:] == (BLOCK, kv_heads * dim), "the cache is [blocks, 128, heads * dim]")
        require(block_table.dtype == torch.int32, "the block table is int32")
        require(block_table.device == query.device, "the block table is on the device")
        require(block_table.shape[:-1] == (len(queries),), "a table row for each sequence")
        needed = [-(-length // BLOCK) for length in actual_seq_lengths_kv]
        require(max(needed) <= block_table.shape[1], "the table covers each KV length")
        require(sum(needed) <= len(key), "the cache has as many blocks as the sequences use")
        used = [row[:count] for row, count in zip(block_table, needed, strict=True)]
        # The device does not check this one, and reads whatever lies there.
        require(all(0 <= row.min() <= row.max() < len(key) for row in used), "block ids in range")
        keys, values = (
            [
                cache[row].view(-1, kv_heads, dim)[:length]
                for row, length in zip(used, actual_seq_lengths_kv, strict=True)
            ]
            for cache in (key, value)
        )
    return _attend(queries, keys, values, scale, causal=sparse_mode == 3).view(form), torch.empty(0)


def npu_fusion_attention(
    query, key, value, head_num, input_layout, scale, actual_seq_qlen, actual_seq_kvlen
):
    require(input_layout == "TND" and query.ndim == 3, "the layout is TND")
    require(query.shape[1] == head_num, "head_num is the query's")
    require(1 <= query.shape[2] <= 768, "the head dim is 1 to 768")
    keys, values = (_cut(each, actual_seq_kvlen) for each in (key, value))
    out = _attend(_cut(query, actual_seq_qlen), keys, values, scale, causal=False)
    return out, torch.empty(0), torch.empty(0), torch.empty(0), 0, 0, 0


def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, cache_mode="PA_NZ"):
    """2.7.1 has no `cache_mode`, and always asks CANN for PA_NZ."""
    tensors = (key, value, key_cache, value_cache)
    require(cache_mode == "Norm", "a cache of [blocks, 128, heads, dim] needs the mode Norm")
    require(all(t.is_contiguous() for t in (*tensors, slot_mapping)), "inputs are contiguous")
    require(len({t.dtype for t in tensors}) == 1, "keys, values and caches have one dtype")
    require(key.ndim == 3 and key.shape == value.shape, "keys are [tokens, heads, dim]")
    require(key_cache.shape[1:] == (BLOCK, *key.shape[1:]), "caches are [blocks, 128, heads, dim]")
    require(key_cache.shape == value_cache.shape, "the caches have one shape")
    require(slot_mapping.shape == key.shape[:1], "a slot for each token")
    _check_slots(slot_mapping, len(key_cache) * BLOCK)
    key_cache.flatten(0, 1)[slot_mapping] = key
    value_cache.flatten(0, 1)[slot_mapping] = value


def npu_scatter_nd_update_(input, indices, updates):
    require(indices.ndim >= 2 and indices.shape[-1] == 1, "indices are [..., 1]")
    require(updates.shape == (*indices.shape[:-1], *input.shape[1:]), "an update for each index")
    require(updates.dtype == input.dtype, "the updates have the input's dtype")
    _check_slots(indices.flatten(), len(input))
    input[indices[..., 0]] = updates
    return input


def _check_slots(slots, capacity):
    require(slots.dtype in (torch.int32, torch.int64), "slots are int32 or int64")
    require(len(slots) and 0 <= slots.min() <= slots.max() < capacity, "slots are in range")
    require(len(slots.unique()) == len(slots), "slots are unique")


def _cut(tokens, ends):
    require(ends and ends[-1] == len(tokens), "lengths are cumulative, and end at the last token")
    require(all(a < b for a, b in pairwise([0, *ends])), "lengths rise, with no leading 0")
    return torch.tensor_split(tokens, ends[:-1])


def _attend(queries, keys, values, scale, causal):
    results = []
    for query, *kv in zip(queries, keys, values, strict=True):
        key, value = (t.float().repeat_interleave(query.shape[1] // t.shape[1], 1) for t in kv)
        scores = torch.einsum("qhd,khd->hqk", query.float(), key) * scale
        if causal:  # aligned to the bottom right
            require(len(query) <= len(key), "a KV length includes the new tokens")
            hidden = torch.ones(scores.shape[1:], dtype=torch.bool).triu(len(key) - len(query) + 1)
            scores.masked_fill_(hidden, -torch.inf)
        results.append(torch.einsum("hqk,khd->qhd", scores.softmax(2), value))
    return torch.cat(results).to(queries[0].dtype).contiguous()


@functools.cache
def fixed_mask():
    return torch.ones(2048, 2048, dtype=torch.int8).triu(1)


def _is_the_fixed_mask(mask):
    if mask is None or mask.dtype != torch.int8 or mask.shape != (2048, 2048):
        return False
    return torch.equal(mask.view(torch.int64), fixed_mask().view(torch.int64))
