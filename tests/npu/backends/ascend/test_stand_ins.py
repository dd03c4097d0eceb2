"""The stand-ins refuse what an Ascend NPU would, and the real schemas what they do not allow.

Each case changes a call that is accepted, and names the one limit that the change breaks.
"""

import pytest
import torch

from tests.npu.backends import subjects
from tests.npu.backends.ascend import wheels
from tests.npu.backends.ascend.attention import fixed_mask
from tests.npu.backends.ascend.limits import Rejected


def half(*shape):
    return torch.ones(shape, dtype=torch.bfloat16)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def int8(*shape):
    return torch.ones(shape, dtype=torch.int8)


def heads(count, kv_count, dim):
    cache = half(3, 128, kv_count * dim)
    tensors = {"query": half(3, count, dim), "key": cache, "value": cache}
    return tensors | {"num_heads": count, "num_key_value_heads": kv_count}


_TND = {"input_layout": "TND", "block_size": 128, "scale": 0.1, "actual_seq_lengths": [2, 3]}
_PAGED = heads(4, 2, 128) | _TND | {"sparse_mode": 3, "atten_mask": fixed_mask()}
_PAGED |= {"actual_seq_lengths_kv": [130, 1], "block_table": ints([[0, 1], [2, 0]])}
_QKV = dict.fromkeys(("query", "key", "value"), half(3, 2, 128))
_ROPE = {"positions": ints([0, 1]), "query": half(2, 256), "key": half(2, 128), "head_size": 128}
_MANY = list(range(1, 4098))

# By name: the operator, an accepted call, and (the limit, the change that breaks it).
CASES = {
    "paged": (
        "npu_fused_infer_attention_score",
        _PAGED,
        ("layout is TND", {"input_layout": "BNSD"}),
        ("all of its rows", {"input_layout": "BSH"}),
        ("rank 3", {"query": half(3, 512)}),
        ("fp16 or bf16", {"query": half(3, 4, 128).float()}),
        ("one dtype", {"query": half(3, 4, 128).half()}),
        ("contiguous", {"key": half(3, 128, 512)[..., :256]}),
        ("head dim", heads(4, 2, 80)),
        ("num_heads", {"num_heads": 8}),
        ("65535 wide", {"num_key_value_heads": 512}),
        ("256 query heads", heads(258, 6, 64)),
        ("whole group", heads(5, 2, 128)),
        ("at most 64", heads(65, 1, 64)),
        ("block size", {"block_size": 16}),
        ("sparse mode", {"sparse_mode": 2}),
        ("mask", {"atten_mask": None}),
        ("mask", {"atten_mask": fixed_mask().half()}),
        ("mask", {"atten_mask": fixed_mask()[:10, :10]}),
        ("mask", {"atten_mask": 1 - fixed_mask()}),
        ("cumulative", {"actual_seq_lengths": None}),
        ("cumulative", {"actual_seq_lengths": [2, 1]}),
        ("leading 0", {"actual_seq_lengths": [0, 2, 3]}),
        ("4096 sequences", {"query": half(4097, 4, 128), "actual_seq_lengths": _MANY}),
        ("KV length for each", {"actual_seq_lengths_kv": [130]}),
        ("includes the new tokens", {"actual_seq_lengths_kv": [1, 1]}),
        ("the cache is", dict.fromkeys(("key", "value"), half(24, 16, 256))),
        ("int32", {"block_table": ints([[0, 1], [2, 0]]).long()}),
        ("table row", {"block_table": ints([[0, 1]])}),
        ("table covers", {"block_table": ints([[0], [2]])}),
        ("as many blocks", {"actual_seq_lengths_kv": [130, 131]}),
        ("block ids", {"block_table": ints([[0, 3], [2, 0]])}),
        ("does not compute pse_shift", {"pse_shift": half(1)}),
    ),
    "vision": (
        "npu_fused_infer_attention_score",
        _QKV | _TND | {"num_heads": 2, "actual_seq_lengths_kv": [2, 3]},
        ("head dim", dict.fromkeys(_QKV, half(3, 2, 80))),
        ("cumulative", {"actual_seq_lengths_kv": [2, 1]}),
        ("no mask", {"atten_mask": fixed_mask()}),
    ),
    "fusion": (
        "npu_fusion_attention",
        _QKV
        | {"head_num": 2, "input_layout": "TND", "actual_seq_qlen": [3], "actual_seq_kvlen": [3]},
        ("1 to 768", dict.fromkeys(_QKV, half(3, 2, 769))),
    ),
    "write": (
        "npu_scatter_pa_kv_cache",
        dict.fromkeys(("key", "value"), half(2, 2, 64))
        | dict.fromkeys(("key_cache", "value_cache"), half(1, 128, 2, 64))
        | {"slot_mapping": ints([0, 127]), "cache_mode": "Norm"},
        ("Norm", {"cache_mode": "PA_NZ"}),
        ("contiguous", {"key": half(2, 6, 64)[:, 2:4]}),
        ("one dtype", {"key": half(2, 2, 64).half()}),
        ("caches are", {"key_cache": half(8, 16, 2, 64)}),
        ("int32 or int64", {"slot_mapping": ints([0, 1]).short()}),
        ("in range", {"slot_mapping": ints([0, -1])}),
        ("in range", {"slot_mapping": ints([0, 128])}),
        ("unique", {"slot_mapping": ints([5, 5])}),
    ),
    "scatter": (
        "npu_scatter_nd_update_",
        {"input": half(9, 2), "indices": ints([[8]]), "updates": half(1, 2)},
        ("indices are", {"indices": ints([8])}),
        ("in range", {"indices": ints([[9]])}),
        ("dtype", {"updates": half(1, 2).float()}),
    ),
    "norm": (
        "npu_rms_norm",
        {"input": half(2, 8), "gamma": half(8).float()},
        ("rank 2 to 8", {"input": half(8)}),
        ("last dimensions", {"gamma": half(7)}),
        ("dtype, or fp32", {"gamma": half(8).half()}),
    ),
    "add and norm": (
        "npu_add_rms_norm",
        {"x1": half(2, 8), "x2": half(2, 8), "gamma": half(8)},
        ("x1's dtype", {"gamma": half(8).float()}),
        ("not empty", {"x1": half(0, 8), "x2": half(0, 8)}),
    ),
    "swiglu": (
        "npu_swiglu",
        {"input": half(2, 8)},
        ("even", {"input": half(2, 7)}),
        ("contiguous", {"input": half(2, 16)[:, :8]}),
        ("not empty", {"input": half(0, 8)}),
    ),
    "mrope": (
        "npu_mrope",
        _ROPE | {"cos_sin_cache": half(4, 128)},
        ("rank 2", {"query": half(2, 2, 128)}),
        ("one dtype", {"cos_sin_cache": half(4, 128).float()}),
        ("multiples of 32", {"head_size": 80}),
        ("in the cache", {"positions": ints([0, 4])}),
        ("plain RoPE", {"positions": ints([[0, 1]] * 3)}),
        ("three that are listed", {"mrope_section": [20, 22, 22]}),
        ("fill half", {"mrope_section": [8, 12, 12]}),
        ("M-RoPE has positions", {"mrope_section": [16, 24, 24]}),
    ),
    "rotary": (
        "npu_rotary_mul",
        {"input": half(1, 3, 2, 80), "r1": half(1, 3, 1, 80), "r2": half(1, 3, 1, 80)},
        ("cos and sin are", {"r1": half(1, 3, 1, 40), "r2": half(1, 3, 1, 40)}),
        ("even", {"input": half(1, 3, 2, 81)}),
        ("below 896", {"input": half(1, 3, 2, 896)}),
        ("one dtype", {"r1": half(1, 3, 1, 80).float()}),
    ),
    "rotary in place": (
        "npu_apply_rotary_pos_emb",
        {name: half(3, 1, 64) for name in ("query", "key", "cos", "sin")} | {"layout": "TND"},
        ("64 or 128", {"query": half(3, 1, 80)}),
        ("BSND or TND", {"layout": "BSH"}),
    ),
    "int8": (
        "npu_weight_quant_batchmatmul",
        {"x": half(2, 64), "weight": int8(64, 5), "bias": half(5).float()}
        | {"antiquant_scale": half(2, 5), "antiquant_offset": half(2, 5)}
        | {"antiquant_group_size": 32},
        ("rank 2", {"x": half(1, 2, 64)}),
        ("not empty", {"x": half(0, 64)}),
        ("fp16 or bf16", {"x": half(2, 64).float()}),
        ("signed int8", {"weight": int8(64, 5).byte()}),
        ("share K", {"x": half(2, 32)}),
        ("65535", {"weight": int8(64, 65536)}),
        ("65535", {"x": half(2, 65536), "weight": int8(65536, 5)}),
        ("x's dtype", {"antiquant_scale": half(2, 5).half()}),
        ("multiple of 32", {"antiquant_group_size": 48}),
        ("below K", {"antiquant_group_size": 64}),
        ("the scale is", {"antiquant_scale": half(5, 2)}),
        ("without groups", {"antiquant_group_size": 0}),
        ("offset is like", {"antiquant_offset": half(1, 5)}),
        ("fp32 with bf16", {"bias": half(5)}),
    ),
    "pack 4 bits": (
        "npu_convert_weight_to_int4pack",
        {"weight": int8(3, 16).int()},
        ("int32", {"weight": int8(3, 16)}),
        ("contiguous", {"weight": int8(16, 3).int().T}),
        ("multiple of 8", {"weight": int8(3, 12).int()}),
        ("-8 to 7", {"weight": int8(3, 16).int() * 8}),
    ),
    "static rounding": (
        "npu_quantize",
        {"input": half(2, 8), "scales": half(8), "zero_points": half(8), "dtype": torch.qint8}
        | {"axis": -1, "div_mode": False},
        ("the input's dtype", {"scales": half(8).float()}),
        ("for each input", {"scales": half(7)}),
        ("like the scales", {"zero_points": int8(8)}),
        ("qint8", {"dtype": torch.int32}),
    ),
    "dynamic rounding": (
        "npu_dynamic_quant",
        {"input": half(2, 8)},
        ("fp16 or bf16", {"input": half(2, 8).float()}),
        ("rank 2", {"input": half(8)}),
    ),
    "w8a8": (
        "npu_quant_matmul",
        {"x1": int8(2, 8), "x2": int8(8, 5), "scale": half(5).float(), "bias": int8(5).int()}
        | {"output_dtype": torch.float16},
        ("int8", {"x1": half(2, 8)}),
        ("not empty", {"x1": int8(0, 8)}),
        ("65535", {"x2": int8(8, 65536)}),
        ("the scale is", {"scale": half(5, 1).float()}),
        ("listed dtypes", {"bias": half(5).float()}),
        ("listed dtypes", {"scale": int8(5).long(), "output_dtype": torch.bfloat16}),
        ("for each row", {"pertoken_scale": half(2, 1).float()}),
        ("listed dtypes", {"output_dtype": torch.float32}),
    ),
    "filter": (
        "npu_top_k_top_p",
        {"logits": half(1, 2000), "p": half(1), "k": ints([1024])},
        ("k is int32", {"p": ints([5]), "k": half(1)}),
        ("1 to 1024", {"k": ints([1025])}),
        ("1 to 1024", {"k": ints([0])}),
        ("p is like", {"p": half(1).float()}),
    ),
}


@pytest.mark.parametrize(
    ("version", "case"),
    [(v, case) for v in wheels.VERSIONS for case in CASES if (v, case) != ("2.7.1", "write")],
)
def test_a_call_that_breaks_a_limit_is_rejected(version, case):
    subjects.use_stand_ins(version)
    name, accepted, *wrong = CASES[case]
    operator = getattr(torch.ops.npu, name)
    operator(**accepted)
    for limit, change in wrong:
        with pytest.raises(Rejected, match=f"561002: .*{limit}"):
            operator(**accepted | change)


@pytest.mark.parametrize("version", wheels.VERSIONS)
@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"scale_value": 0.1}, "Unknown keyword"),
        ({"actual_seq_lengths": "2, 3"}, "actual_seq_lengths"),
    ],
)
def test_the_wheels_schema_refuses_an_unknown_or_mistyped_argument(version, change, complaint):
    subjects.use_stand_ins(version)
    with pytest.raises(RuntimeError, match=complaint):
        torch.ops.npu.npu_fused_infer_attention_score(**_PAGED | change)


def test_the_kv_write_of_2_7_1_cannot_fill_the_cache_that_attention_reads():
    subjects.use_stand_ins("2.7.1")
    accepted = dict(CASES["write"][1])
    with pytest.raises(RuntimeError, match="cache_mode"):
        torch.ops.npu.npu_scatter_pa_kv_cache(**accepted)
    del accepted["cache_mode"]
    with pytest.raises(Rejected, match="Norm"):
        torch.ops.npu.npu_scatter_pa_kv_cache(**accepted)
