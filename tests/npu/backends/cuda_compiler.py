"""Compiles what the CUDA back end would launch for Qwen2.5-VL-7B, down to a card's machine code.

    python -m tests.npu.backends.cuda_compiler CAPABILITY DTYPE

It needs no card, but a process of its own, without TRITON_INTERPRET. The back end runs on tensors
that have no memory, and a launch stops once it has its kernel. It prints a JSON line for each.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from npu.backends.base import Linear, Norm, Projection
from npu.backends.cuda import CudaBackend
from npu.backends.cuda.card import Card
from npu.backends.delta_net.weights import DeltaWeights
from npu.backends.experts.base import Experts
from npu.config.cache_spec import RecurrentState
from npu.config.parts.experts import Routing
from npu.quantization.matrices import FloatMatrix, W8A8Matrix, WeightOnlyMatrix
from npu.runner.attention_metadata import AttentionMetadata
from npu.runner.state_cache import StateMetadata

CUOBJDUMP = f"{triton.__path__[0]}/backends/nvidia/bin/cuobjdump"
HIDDEN, INNER, HEADS, KV_HEADS, HEAD_DIM = 3584, 18944, 28, 4, 128
MOE_HIDDEN, EXPERT = 2048, 768
# Each step's rows in each sequence. The first are those of a warm-up.
WARM_UP = [[1], [1, 1], [2048]]
LATER = [[16], [1] * 16, [1] * 17, [1, 63], [65], [1] * 256, [1, 300, 1], [3]]


def projection(outputs, inputs, bias=False, quantized=False):
    offsets = torch.zeros(outputs) if bias else None
    if not quantized:
        return Projection.of(FloatMatrix(torch.empty(outputs, inputs, device="meta"), offsets))
    if quantized in ("static", "dynamic"):
        levels = torch.empty(outputs, inputs, dtype=torch.int8, device="meta")
        static = (torch.ones(1), torch.ones(1), torch.ones(outputs).int()) * (quantized == "static")
        return Projection.of(W8A8Matrix(levels, torch.ones(outputs), offsets, *static))
    of_input = torch.arange(inputs) // 128
    zeros = torch.zeros(inputs // 128, outputs, dtype=torch.uint8)
    words = torch.empty(inputs * quantized // 32, outputs, dtype=torch.int32, device="meta")
    return Projection.of(WeightOnlyMatrix(words, of_input.int(), zeros, zeros.float(), offsets))


def linears():
    rms = Norm(torch.ones(HIDDEN), None, 1e-6)
    for quantized in (False, 8, 4, "static", "dynamic"):
        yield Linear((projection(INNER, HIDDEN, quantized=quantized),) * 2, rms, "swiglu")
        yield Linear((projection(HIDDEN, INNER, quantized=quantized),), residual=True)
    # SigLIP's, for the branches that Qwen does not take.
    layer = Norm(torch.ones(768), torch.ones(768), 1e-6)
    yield Linear((projection(3072, 768, bias=True),), layer, "gelu")


def experts(backend):
    """An eighth of a layer of Qwen3-30B-A3B, in each format."""
    routing, found = Routing(128, 8, True, range(16)), []
    for quantized in (False, 8, 4, "static", "dynamic"):
        shapes = ((EXPERT, MOE_HIDDEN), (EXPERT, MOE_HIDDEN), (MOE_HIDDEN, EXPERT))
        parts = ((projection(*shape, quantized=quantized),) * 16 for shape in shapes)
        found.append(backend.prepare_experts(Experts(None, routing, *parts, residual=True)))
    return found


def expert_step(backend, kernels, rows):
    x, logits = backend.empty(rows, MOE_HIDDEN), backend.empty(rows, 129)
    for kernel in kernels:
        kernel(x, logits, x, x.to(backend.residual_dtype))


def hybrid_step(backend, counts):
    """One rank of two of Qwen3.5-27B."""
    shape, rows = RecurrentState(8, 24, 128, 128, 4), sum(counts)
    sizes = [(8, 4, shape.head_channels), (24,), (24,), (128,), (9, 8, shape.head_floats)]
    *vectors, states = (backend.empty(*size).float() for size in sizes)
    x, out = backend.empty(rows, sum(shape.widths)), backend.empty(rows, shape.widths[2])
    metadata = StateMetadata(counts, 7, lambda table, out=None: backend.place(table))
    backend.delta_net(x, DeltaWeights(shape, *vectors, 1e-6), states, metadata, out)
    backend.gate_attention(out, out)
    spans = [(5, 5 + count, [0] * (count // 16 + 2)) for count in counts]
    batch = AttentionMetadata.causal(spans, backend.block_size, 256, backend.place)
    attention(backend, batch, backend.empty(2, 4096, backend.block_size, 2, 256), 12, 2, 64)


def step(backend, kernels, counts):
    rows = sum(counts)
    for linear, kernel in kernels:
        inputs = linear.projections[0].inputs
        x, out = backend.empty(rows, inputs), backend.empty(rows, linear.outputs)
        stream = backend.residual_dtype
        kernel(*((x, out.to(stream)) if linear.residual else (x.to(stream), out)))
    spans = [(5, 5 + count, [0] * (count // 16 + 2)) for count in counts]
    batch = AttentionMetadata.causal(spans, backend.block_size, HEAD_DIM, backend.place)
    pages = backend.empty(2, 4096, backend.block_size, KV_HEADS, HEAD_DIM)
    attention(backend, batch, pages, HEADS, KV_HEADS)
    segments = AttentionMetadata.bidirectional(
        [4 * n for n in counts] + [64], 16, 80, backend.place
    )
    attention(backend, segments, backend.scratch_pages(segments, 16, 80, None), 16, 16)


def attention(backend, metadata, pages, heads, kv_heads, rotated=None):
    rows, head_dim = len(metadata.rows), metadata.head_dim
    qkv = backend.empty(rows, (heads + 2 * kv_heads) * head_dim)
    if heads != kv_heads:
        backend.normalize_heads(qkv, Norm(backend.empty(heads + kv_heads, head_dim), None, 1e-6))
    backend.store_kv(qkv, backend.empty(rows, rotated or head_dim).float(), pages, metadata)
    backend.attend(qkv, pages, metadata, backend.empty(rows, heads * head_dim))


def describe(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [CUOBJDUMP, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": kernel.metadata.shared,
        "loads_16_bytes": bool(re.search(r"ld\.global\S*\.v4\.b32|cp\.async\.cg", ptx)),
        "uses_matrix_units": "mma" in ptx,
    }


def main(capability, dtype):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernel = run(self, *args, warmup=True, **options)
        if kernel.hash not in compiled:
            compiled[kernel.hash] = kernel
            print(json.dumps(describe(kernel) | {"is_late": counts in LATER}), flush=True)

    triton.JITFunction.run = compile_only
    backend = CudaBackend(torch.device("cpu"), dtype, print)
    backend.device, backend.card = torch.device("meta"), Card(capability, 108)
    kernels = [(linear, backend.prepare(linear)) for linear in linears()]
    layers = experts(backend)
    for counts in WARM_UP + LATER:
        expert_step(backend, layers, sum(counts))
        hybrid_step(backend, counts)
        step(backend, kernels, counts)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
