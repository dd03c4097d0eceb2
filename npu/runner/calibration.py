"""Runs a float model over a short text, to learn what inputs each of its projections gets.

npu.quantization.int4 rounds by that knowledge. This runs on the host whatever the device, and only
when the weight cache lacks something. It holds no weights: each is read when it is needed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from msgspec.structs import replace
from torch import Tensor

from npu.backends.base import Fusion, Kernel, Linear, Projection
from npu.backends.reference import ReferenceBackend, plain_kernel
from npu.batch import EMPTY_STATE, Batch, Chunk, Steps
from npu.config.spec import BLOCK_SIZE, ModelSpec
from npu.config.tokenizer_files import SavedTokenizer
from npu.distributed.ranks import ALONE
from npu.distributed.shard import Shard
from npu.models.decoder import Decoder
from npu.quantization.int4 import InputSummary
from npu.quantization.matrices import FloatMatrix, Matrix
from npu.quantization.workers import repeatable_map, single_threaded
from npu.runner.forward import Forward
from npu.runner.kv_cache import new_zeros
from npu.runner.progress import SLICE_ROWS, Pace
from npu.weights.loader import Checkpoint

_MOST_TOKENS = 256
_OUTPUTS_AT_ONCE = 512
# Only the strongest directions of the inputs are kept, and those hardly depend on the text.
_TEXT = """The river rose by 2.4 metres in March 1987, and the town council (which had been warned \
twice) voted to build a new bridge. "We can't wait any longer," said the mayor, Anna Lindqvist.

Question: Why does ice float on water?
Answer: Its molecules form an open lattice, so it is about 9% less dense than the liquid.

def average(values: list[float]) -> float:
    return sum(values) / len(values) if values else 0.0

{"name": "invoice", "total": 153.20, "paid": false}

If 3x + 7 = 22, then x = 5. Please summarize the main points:
1. **Cost**: prices fell, although demand grew.
2. She opened the door slowly, wondering who would call so late at night.

今天天气很好。Hier soir, nous avons lu un livre. Thank you! How can I help you today?"""


def summarize_inputs(spec: ModelSpec, tick: Callable[[str], None]) -> dict[str, InputSummary]:
    """By the key of each whole projection.

    A mixture of experts gets none, since a short text would not reach most of its experts.
    """
    files = SavedTokenizer(Path(spec.folder))
    if spec.quantization is not None or spec.text.experts or not files.exists():
        return {}
    # The weight cache is shared by every dtype and device.
    spec = replace(spec, quantize_at_load=None, device="cpu", dtype=spec.stored_dtype)
    spec = replace(spec, text=replace(spec.text, mtp=None))
    ids = files.load().encode(_TEXT).ids
    tokens = [each for each in ids if each < spec.text.vocab]
    if not (tokens := tokens[: min(_MOST_TOKENS, spec.text.max_positions)]):
        return {}
    blocks = range(-(-len(tokens) // BLOCK_SIZE))
    chunk = Chunk(tokens, 0, blocks, pages=(EMPTY_STATE, 0) if spec.text.states else None)
    with single_threaded() as threads:
        backend = _Observer(tick, threads)
        weights = Checkpoint(spec, tick, without=spec.vision_tensors)
        model = Decoder(spec, Shard.of(spec), weights, backend)
        steps = Steps(len(tokens), 1, state_pages=1)
        forward = Forward(model, backend, ALONE, len(blocks), steps, new_zeros)
        forward(Batch.of([chunk]), None, list(range(len(tokens))))
        weights.watch.check()
    return backend.summaries


class _Uncut(Pace):
    """A projection must see all the rows at once. It ticks by its outputs instead."""

    def slices(self, rows: int, flops_per_row: int, multiple: int = SLICE_ROWS) -> Iterator[slice]:
        yield slice(0, rows)


class _Observer(ReferenceBackend):
    def __init__(self, tick: Callable[[str], None], threads: int) -> None:
        super().__init__(tick)
        self.pace, self._threads = _Uncut(tick), threads
        self.summaries: dict[str, InputSummary] = {}

    def prepare(self, linear: Linear) -> Kernel:
        parts, norm = linear.projections, self.hold_norm(linear.norm) if linear.norm else None
        widths = tuple(part.outputs for part in parts)
        fusion = Fusion(parts[0].inputs, widths, norm, linear.activation, linear.residual)

        def multiply(x: Tensor) -> Tensor:
            if summary := InputSummary.of(x):
                self.summaries |= {part.key: summary for part in parts if part.key}
            return torch.cat([self._multiply(part, x) for part in parts], dim=1)

        return plain_kernel([cast(Matrix, _Product(multiply))], fusion)

    def _multiply(self, projection: Projection, x: Tensor) -> Tensor:
        matrix = projection.read()
        assert isinstance(matrix, FloatMatrix)
        products = repeatable_map(
            lambda rows: x @ rows.float().T,
            matrix.weight.split(_OUTPUTS_AT_ONCE),
            lambda: self.pace.tick("calibrating"),
            self._threads,
        )
        y = torch.cat(products, dim=1)
        return y if matrix.bias is None else y + matrix.bias


@dataclass(frozen=True, slots=True)
class _Product:
    """Stands in for all of a Linear's matrices."""

    multiply: Callable[[Tensor], Tensor]
