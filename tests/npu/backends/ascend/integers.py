"""Stand-ins for W8A8's operators, and for the one that packs 4-bit weights."""

import torch

from tests.npu.backends.ascend.limits import FLOATS, HALVES, require

# The dispatcher gives a dtype as its number, if the schema declares an int.
_DTYPES = {1: torch.int8, 5: torch.float16, 12: torch.qint8, 15: torch.bfloat16}
# The vendor does not say where in a word each level lies. No caller may depend on this order.
_SHIFTS = 4 * torch.tensor([3, 0, 6, 1, 7, 4, 2, 5], dtype=torch.int32)
_ANY_BIAS = (None, torch.int32, *FLOATS)
# By the output's dtype and whether rows have scales: the dtypes of the scale, and of the bias.
_PRODUCTS = {
    (torch.float16, False): ((torch.int64, torch.float32), (None, torch.int32)),
    (torch.float16, True): ((torch.float32,), _ANY_BIAS),
    (torch.bfloat16, False): ((torch.float32, torch.bfloat16), _ANY_BIAS),
    (torch.bfloat16, True): ((torch.float32, torch.bfloat16), _ANY_BIAS),
}


def npu_convert_weight_to_int4pack(weight):
    require(weight.ndim == 2 and weight.dtype == torch.int32, "the weight is an int32 matrix")
    require(weight.is_contiguous(), "the weight is contiguous")
    require(weight.shape[1] % 8 == 0, "the last dimension is a multiple of 8")
    require(-8 <= weight.min() <= weight.max() <= 7, "the levels are -8 to 7")
    return ((weight.unflatten(1, (-1, 8)) & 15) << _SHIFTS).sum(2).int()


def unpack_int4(words):
    return (((words[..., None] >> _SHIFTS & 15) ^ 8) - 8).flatten(-2).to(torch.int8)


def npu_quantize(input, scales, zero_points, dtype, axis, div_mode):
    require(not div_mode and axis == -1, "the stand-in multiplies along the last axis")
    require(_DTYPES.get(dtype, dtype) in (torch.qint8, torch.int8), "the result is qint8 or int8")
    require(input.dtype in FLOATS and scales.dtype == input.dtype, "scales have the input's dtype")
    require(scales.shape in ((1,), input.shape[-1:]), "one scale, or one for each input")
    y = input.float() * scales.float()
    if zero_points is not None:
        is_alike = (zero_points.shape, zero_points.dtype) == (scales.shape, scales.dtype)
        require(is_alike, "the zero points are like the scales")
        y += zero_points
    return y.round().clamp(-128, 127).to(torch.int8)


def npu_dynamic_quant(input):
    require(input.dtype in HALVES, "the input is fp16 or bf16")
    require(input.ndim >= 2 and input.numel(), "the input has rank 2 or more, and is not empty")
    scale = input.float().abs().amax(-1) / 127
    return (input.float() / scale[..., None]).nan_to_num(0).round().to(torch.int8), scale


def npu_quant_matmul(x1, x2, scale, pertoken_scale, bias, output_dtype):
    require(x1.dtype == x2.dtype == torch.int8, "both matrices are int8")
    require(x1.ndim == x2.ndim == 2 and x1.shape[1] == len(x2), "they are [M, K] and [K, N]")
    require(x1.numel() and x2.numel(), "they are not empty")
    require(max(x2.shape) <= 65535, "K and N are at most 65535")
    require(scale.shape in ((1,), x2.shape[1:]), "the scale is [1] or [N]")
    require(bias is None or bias.shape == x2.shape[1:], "the bias is [N]")
    dtype, by_row = _DTYPES.get(output_dtype, output_dtype), pertoken_scale is not None
    if by_row:
        form = (pertoken_scale.shape, pertoken_scale.dtype)
        require(form == ((len(x1),), torch.float32), "a float32 scale for each row")
    scales, biases = _PRODUCTS.get((dtype, by_row), ((), ()))
    bias_dtype = None if bias is None else bias.dtype
    require(scale.dtype in scales and bias_dtype in biases, "one of the listed dtypes' rows")
    y = x1.double() @ x2.double() + (bias if bias_dtype == torch.int32 else 0)
    y *= scale.int().view(torch.float32) if scale.dtype == torch.int64 else scale
    y *= pertoken_scale[:, None] if by_row else 1
    return (y + bias if bias_dtype in FLOATS else y).to(dtype)
