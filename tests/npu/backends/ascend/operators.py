"""Stand-ins for the norms, rotations, SwiGLU, the int8 product and the sampling filter."""

import torch

from tests.npu.backends.ascend.integers import unpack_int4
from tests.npu.backends.ascend.limits import FLOATS, HALVES, require

_SECTIONS = ([16, 24, 24], [24, 20, 20], [8, 12, 12])


def npu_rms_norm(input, gamma, epsilon):
    require(2 <= input.ndim <= 8, "the input has rank 2 to 8")
    require(input.dtype in FLOATS and input.numel(), "the input is floats, and not empty")
    require(gamma.dtype in (input.dtype, torch.float32), "gamma has the input's dtype, or fp32")
    require(gamma.shape == input.shape[-gamma.ndim :], "gamma has the input's last dimensions")
    axes = tuple(range(-gamma.ndim, 0))
    factor = (input.float().square().mean(axes, keepdim=True) + epsilon).rsqrt()
    return (input * factor * gamma).to(input.dtype).contiguous(), factor


def npu_add_rms_norm(x1, x2, gamma, epsilon):
    require(x1.shape == x2.shape and x1.dtype == x2.dtype, "x1 and x2 are alike")
    require(gamma.dtype == x1.dtype, "gamma has x1's dtype")
    return *npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def npu_swiglu(input, dim):
    require(input.dtype in FLOATS and input.numel(), "the input is floats, and not empty")
    require(input.shape[dim] % 2 == 0, "the width is even")
    require(input.is_contiguous(), "the input is contiguous")
    gate, up = input.float().chunk(2, dim)
    return (gate * gate.sigmoid() * up).to(input.dtype)


def npu_mrope(positions, query, key, cos_sin_cache, head_size, mrope_section, rotary_mode):
    require(rotary_mode == "half", "the mode is half")
    require(query.ndim == key.ndim == cos_sin_cache.ndim == 2, "q, k and the cache have rank 2")
    require(query.dtype == key.dtype == cos_sin_cache.dtype, "q, k and the cache have one dtype")
    require(positions.dtype in (torch.int32, torch.int64), "positions are int32 or int64")
    width = cos_sin_cache.shape[1]
    require(head_size % 32 == width % 32 == 0, "head_size and rotary_dim are multiples of 32")
    require(width <= head_size, "rotary_dim is at most head_size")
    require(query.shape[1] % head_size == key.shape[1] % head_size == 0, "whole heads")
    require(positions.shape[-1] == len(query) == len(key) > 0, "a position for each token")
    require(0 <= positions.min() <= positions.max() < len(cos_sin_cache), "positions in the cache")
    cos, sin = cos_sin_cache[positions].chunk(2, -1)
    if mrope_section in (None, [0, 0, 0]):
        require(positions.ndim == 1, "plain RoPE has positions [tokens]")
    else:
        require(mrope_section in _SECTIONS, "the sections are one of the three that are listed")
        require(2 * sum(mrope_section) == width, "the sections fill half of rotary_dim")
        require(positions.shape[:-1] == (3,), "M-RoPE has positions [3, tokens]")
        cos, sin = (
            torch.cat([part[axis] for axis, part in enumerate(each.split(mrope_section, -1))], -1)
            for each in (cos, sin)
        )

    def rotate(flat):
        heads = flat.unflatten(1, (-1, head_size))
        turned = _turn(heads[..., :width], cos.tile(2)[:, None], sin.tile(2)[:, None])
        return torch.cat([turned, heads[..., width:]], 2).flatten(1)

    return rotate(query), rotate(key)


def npu_rotary_mul(input, r1, r2, rotary_mode):
    require(rotary_mode == "half", "the mode is half")
    require(input.ndim == 4 and input.numel(), "the input is [batch, tokens, heads, dim]")
    _, tokens, heads, dim = input.shape
    require(dim % 2 == 0 and dim < 896, "the head dim is even and below 896")
    require(max(len(input), heads) < 1000, "the batch and the heads are below 1000")
    require(r1.shape == r2.shape == (1, tokens, 1, dim), "cos and sin are [1, tokens, 1, dim]")
    require(input.dtype == r1.dtype == r2.dtype, "the input, cos and sin have one dtype")
    return _turn(input, r1, r2)


def npu_apply_rotary_pos_emb(query, key, cos, sin, layout, rotary_mode):
    require(rotary_mode == "half", "the mode is half")
    layout = "BSND" if layout == "BSH" else layout  # 2.7.1's name for it
    require(layout in ("BSND", "TND") and query.ndim == len(layout), "the layout is BSND or TND")
    require(query.shape[-1] in (64, 128), "the head dim is 64 or 128")
    require(query.dtype == key.dtype == cos.dtype == sin.dtype, "all four have one dtype")
    require(
        cos.shape == sin.shape == (*query.shape[:-2], 1, query.shape[-1]), "a cos for each token"
    )
    require(query.shape[-2] + key.shape[-2] <= 74, "all heads fit in a core's buffer")
    return query.copy_(_turn(query, cos, sin)), key.copy_(_turn(key, cos, sin))


def npu_weight_quant_batchmatmul(
    x, weight, antiquant_scale, antiquant_offset, bias, antiquant_group_size
):
    scale, offset, size = antiquant_scale, antiquant_offset, antiquant_group_size
    require(x.ndim == 2 and x.numel(), "x has rank 2, and is not empty")
    require(x.dtype in HALVES, "x is fp16 or bf16")
    if weight.dtype == torch.int32:
        require(weight.is_contiguous(), "the stand-in takes 4-bit words as [K, N / 8]")
        weight = unpack_int4(weight)
    require(weight.ndim == 2 and weight.dtype == torch.int8, "the weight is signed int8 [K, N]")
    inputs, outputs = weight.shape
    require(x.shape[1] == inputs, "x and the weight share K")
    require(max(inputs, outputs) <= 65535, "K and N are at most 65535")
    dense = (t.is_contiguous() or t.T.is_contiguous() for t in (x, weight))
    require(all(dense), "x and the weight are contiguous, or the transpose of that")
    require(scale.dtype == x.dtype, "the scale has x's dtype")
    if size:
        require(size % 32 == 0 and 32 <= size < inputs, "a group is a multiple of 32 below K")
        require(scale.shape == (-(-inputs // size), outputs), "the scale is [groups, N]")
    else:
        require(scale.shape in ((outputs,), (1, outputs)), "the scale is [N] without groups")
    if offset is None:
        offset = torch.zeros_like(scale)
    require((offset.shape, offset.dtype) == (scale.shape, x.dtype), "the offset is like the scale")
    group = torch.arange(inputs) // (size or inputs)
    offset, scale = (each.float().reshape(-1, outputs)[group] for each in (offset, scale))
    y = x.float() @ ((weight + offset) * scale)
    if bias is not None:
        wanted = torch.float32 if x.dtype == torch.bfloat16 else torch.float16
        require(bias.dtype == wanted, "the bias is fp32 with bf16, and fp16 with fp16")
        require(bias.shape[-1] == bias.numel() == outputs, "the bias is [N]")
        require(bias.is_contiguous(), "the bias is contiguous")
        y += bias
    return y.to(x.dtype)


def npu_top_k_top_p(logits, p, k):
    require(logits.ndim == 2 and logits.dtype in FLOATS, "the logits are floats of rank 2")
    require(p is not None or k is not None, "one of p and k is given")
    rising, order = logits.sort(dim=1, stable=True)
    if k is not None:
        require(k.dtype == torch.int32 and k.shape == (len(logits),), "k is int32 [batch]")
        require(1 <= k.min() <= k.max() <= min(1024, logits.shape[1]), "k is 1 to 1024")
        kth = rising.gather(1, logits.shape[1] - k.long()[:, None])
        rising = rising.masked_fill(rising < kth, -torch.inf)
    if p is not None:
        require(p.dtype == logits.dtype and p.shape == (len(logits),), "p is like a logit column")
        require(0 <= p.min() <= p.max() <= 1, "p is 0 to 1")
        dropped = rising.float().softmax(1).cumsum(1) <= 1 - p[:, None]
        dropped[:, -1] = False
        rising = rising.masked_fill(dropped, -torch.inf)
    return torch.empty_like(logits).scatter_(1, order, rising)


def _turn(x, cos, sin):
    low, high = x.float().chunk(2, -1)
    return (x.float() * cos + torch.cat([-high, low], -1) * sin).to(x.dtype).contiguous()
