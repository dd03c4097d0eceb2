"""Prints one device's self-test. Run it with `python -m` and KIND CARD KERNELS DTYPE [SPEC].

Each line is flushed, since the next operator may hang the process or end it.
"""

import sys
from dataclasses import replace
from typing import cast

import msgspec
import torch

from npu.backends.ascend import AscendBackend
from npu.backends.opening import open_backend, self_test
from npu.backends.self_test.checks import Shapes
from npu.backends.self_test.device_checks import DeviceChecks
from npu.config.parts.experts import Routing
from npu.config.spec import DType, ModelSpec
from npu.distributed.shard import Shard
from npu.quantization.methods import Scheme

_TIMED_KEYS = 8192
_LANGUAGE = Shapes(heads=28, kv_heads=4, head_dim=128, hidden=3584, inner=18944)
_TYPICAL = {
    "Qwen2.5-VL-7B's language model": _LANGUAGE,
    "the same in GPTQ-Int8": replace(_LANGUAGE, schemes=(Scheme(8, 128),)),
    "the same in 4 bits and in W8A8": replace(
        _LANGUAGE, schemes=(Scheme(4, 128), Scheme(8, 0, "static"), Scheme(8, 0, "dynamic"))
    ),
    "its vision tower": Shapes(16, 16, 80, hidden=1280, inner=3420, is_tower=True),
    "Qwen3-30B-A3B's, on the first of two cards": Shapes(
        *(16, 2, 128, 2048, 3072),
        schemes=(Scheme(4, 128), Scheme(8, 0, "dynamic")),
        routing=Routing(128, 8, True, range(64)),
        expert_width=768,
    ),
}


def report(kind: str, card: int, kernels: str, dtype: DType, spec: ModelSpec | None) -> bool:
    """Whether every operator passed. Without a `spec`, the shapes are a typical model's."""
    parts = _TYPICAL
    if spec is not None:
        parts = {"the language model": Shapes.of_shard(spec, Shard.of(spec))}
        parts |= {"the vision tower": Shapes.of_tower(spec)} if spec.vision else {}
    has_passed = True
    for title, shapes in parts.items():
        backend = open_backend(kind, card, kernels, dtype, lambda _: None)
        print(f"{title}: {backend.description}", flush=True)
        for finding in self_test(backend, shapes, dtype):
            print(f"  {finding}", flush=True)
        if isinstance(backend, AscendBackend) and not shapes.is_tower:
            checks = DeviceChecks(shapes, getattr(torch, dtype))
            for name, seconds in checks.attention_seconds(backend, _TIMED_KEYS).items():
                print(f"  {name} over {_TIMED_KEYS:,} keys: {seconds * 1e6:,.0f} µs", flush=True)
        has_passed &= not backend.replaced
    return has_passed


if __name__ == "__main__":
    kind, card, kernels, dtype, *given = sys.argv[1:]
    spec = msgspec.json.decode(given[0], type=ModelSpec) if given else None
    if not report(kind, int(card), kernels, cast(DType, dtype), spec):
        sys.exit("an operator failed")
