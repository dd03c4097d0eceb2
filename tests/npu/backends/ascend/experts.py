"""Stand-ins for the operators of a mixture of experts. What a card leaves unwritten is NaN."""

import torch

from tests.npu.backends.ascend.limits import FLOATS, HALVES, require


def npu_moe_gating_top_k_softmax(x, k):
    require(x.ndim in (2, 3) and x.dtype in FLOATS and x.numel(), "x is floats of rank 2 or 3")
    require(0 < k <= min(x.shape[-1], 1024), "k is 1 to 1024, and at most the experts")
    weights, experts = x.float().softmax(-1).topk(k)
    rows = torch.arange(experts.numel(), dtype=torch.int32).view(k, -1).T.contiguous()
    return weights.to(x.dtype), experts.int(), rows


def npu_moe_init_routing_v2(
    x,
    expert_idx,
    active_num,
    expert_num,
    expert_tokens_num_type,
    expert_tokens_num_flag,
    quant_mode,
    active_expert_range,
):
    require(x.ndim == 2 and x.dtype in FLOATS and x.numel(), "x is floats [rows, hidden]")
    require(expert_idx.ndim == 2 and len(expert_idx) == len(x), "expert_idx is [rows, k]")
    require(expert_idx.dtype == torch.int32, "expert_idx is int32")
    require(0 < expert_num <= 10240, "there are at most 10240 experts")
    require(0 <= expert_idx.min() <= expert_idx.max() < expert_num, "the experts exist")
    require(active_num in (-1, 0, expert_idx.numel()), "the stand-in drops no pair")
    require(quant_mode == -1, "the stand-in does not quantize")
    require(expert_tokens_num_flag and expert_tokens_num_type == 1, "the stand-in gives counts")
    first, end = active_expert_range or (0, expert_num)
    require(0 <= first < end <= expert_num, "the active experts exist")
    experts = expert_idx.flatten()
    active = ((experts >= first) & (experts < end)).nonzero()[:, 0]
    order = active[experts[active].argsort(stable=True)]
    rows = x.new_full((len(experts), x.shape[1]), torch.nan)
    rows[: len(order)] = x[order // expert_idx.shape[1]]
    places = torch.full_like(experts, -1)
    places[order] = torch.arange(len(order), dtype=torch.int32)
    counts = torch.bincount(experts[active] - first, minlength=end - first)
    return rows, places, counts, torch.full([len(experts)], torch.nan)


def npu_grouped_matmul(
    x,
    weight,
    bias,
    scale,
    antiquant_scale,
    antiquant_offset,
    per_token_scale,
    group_list,
    split_item,
    group_type,
    group_list_type,
    output_dtype,
):
    lists = (x, weight, bias, scale, antiquant_scale, antiquant_offset, per_token_scale)
    require(all(each is None or len(each) == 1 for each in lists), "each list has one tensor")
    x, weight, bias, scale, *antiquant, steps = (each and each[0] for each in lists)
    require(split_item in (2, 3) and group_type == 0, "one result, grouped by rows")
    require(x.ndim == 2 and x.is_contiguous() and x.numel(), "x has rank 2, and is contiguous")
    require(weight.ndim == 3 and weight.shape[1] == x.shape[1], "the weight is [groups, K, N]")
    require(weight.is_contiguous() or weight.mT.is_contiguous(), "the weight is dense")
    require(max(weight.shape[1:]) < 65536, "K and N are below 65536")
    require(group_list.dtype == torch.int64, "group_list is int64")
    require(group_list.shape == (len(weight),) and len(weight) <= 1024, "at most 1024 groups")
    require(group_list_type in (0, 1), "group_list has running sums or counts")
    require(group_list_type == 0 or len(group_list) > 1, "a list of counts is longer than 1")
    counts = group_list if group_list_type else group_list.diff(prepend=torch.tensor([0]))
    require(counts.min() >= 0 and counts.sum() <= len(x), "the groups lie within x")

    if x.dtype == torch.int8:
        dtype = torch.bfloat16 if scale.dtype == torch.bfloat16 else torch.float16
        require(weight.dtype == torch.int8 and antiquant == [None, None], "the weight is int8 too")
        require(scale.dtype in (torch.bfloat16, torch.float32), "the scale is bf16 or fp32")
        require(_is(output_dtype, dtype), "a bf16 scale gives bf16, and an fp32 scale fp16")
        require(scale.shape == weight.shape[::2], "the scale is [groups, N]")
        require(
            bias is None or (bias.dtype, bias.shape) == (torch.int32, scale.shape), "int32 bias"
        )
        require(steps is None or (steps.dtype, steps.shape) == (torch.float32, (len(x),)), "steps")
    else:
        require(bias is scale is steps is output_dtype is None, "floats take none of these")
        require(x.dtype in FLOATS, "x is floats or int8")
        dtype, weight = x.dtype, _widened(x.dtype, weight, *antiquant)
    y, start = torch.full((len(x), weight.shape[2]), torch.nan, dtype=torch.float64), 0
    for group, count in enumerate(counts.tolist()):
        rows = slice(start, start := start + count)
        y[rows] = x[rows].double() @ weight[group].double() + (0 if bias is None else bias[group])
        y[rows] *= 1 if scale is None else scale[group]
    return [(y if steps is None else y * steps[:, None]).to(dtype)]


def npu_moe_finalize_routing(
    expanded_permuted_rows, skip1, scales, expanded_src_to_dst_row, drop_pad_mode
):
    results, places = expanded_permuted_rows, expanded_src_to_dst_row
    require(drop_pad_mode in (2, 3), "the stand-in takes places that are numbered row by row")
    require(results.dtype in FLOATS and scales.dtype == results.dtype, "the scales are like it")
    require(places.dtype == torch.int32 and places.shape == (scales.numel(),), "a place for each")
    if drops := drop_pad_mode == 3:
        require(results.ndim == 3 and len(results) >= scales.shape[1], "[E, C, H], with E >= K")
    else:
        require(results.shape[:-1] == places.shape, "the results are [rows * K, H]")
    results = results.flatten(0, -2)
    require(-drops <= places.min() <= places.max() < len(results), "-1 only where pairs drop")
    own = results[places.long()].float().masked_fill(places[:, None] < 0, 0)
    total = (own.view(*scales.shape, -1) * scales[..., None]).sum(1)
    if skip1 is not None:
        require((skip1.shape, skip1.dtype) == (total.shape, results.dtype), "skip1 is like out")
        total += skip1
    return total.to(results.dtype)


def _is(given, dtype):
    """Later wheels take a dtype's number."""
    return given in (dtype, {torch.float16: 5, torch.bfloat16: 15}[dtype])


def _widened(dtype, weight, scale, offset):
    if weight.dtype == dtype:
        require(scale is offset is None, "a float weight has no antiquant scale")
        return weight
    require(dtype in HALVES and weight.dtype in (torch.int8, torch.int32), "int8 or packed int4")
    require(scale.dtype == offset.dtype == dtype, "the scale and the offset have x's dtype")
    require(scale.shape == offset.shape, "the offset is like the scale")
    if weight.dtype == torch.int32:
        require(weight.is_contiguous(), "int4 is packed along N")
        weight = (weight[..., None] << torch.arange(28, -1, -4, dtype=torch.int32) >> 28).flatten(2)
    else:
        require(scale.ndim == 2, "int8 weights have a scale for each channel, and no groups")
    scale, offset = (
        each.float().view(len(weight), -1, weight.shape[2]) for each in (scale, offset)
    )
    require(weight.shape[1] % scale.shape[1] == 0, "the groups divide K")
    group = torch.arange(weight.shape[1]) // (weight.shape[1] // scale.shape[1])
    return (weight + offset[:, group]) * scale[:, group]
