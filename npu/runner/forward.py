"""A step's forward pass on the CPU: its inputs, and the replay of a small one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from npu.backends.base import Backend
from npu.backends.cpu.core_sharing import TimeSlice
from npu.batch import Chunk, Sampling
from npu.config.spec import BLOCK_SIZE
from npu.distributed.ranks import Collective, Ranks
from npu.models.decoder import Decoder
from npu.runner.paging import KVCache, Paging
from npu.runner.progress import SLICE_ROWS

# A step is recorded and replayed if it only decodes, or has up to this many rows. The recordings of
# these sizes are all kept, and of a larger one only the latest, since each holds its activations.
_KEPT_ROWS = 32
_CALIBRATION_RUNS = 4


@dataclass(slots=True)
class _Inputs:
    """A step's tensors. A replayed step's are kept, and refilled for the next of its size."""

    x: Tensor
    rotary: Tensor
    paging: Paging
    replay: Callable[[], object] | None = None


class Forward:
    def __init__(self, model: Decoder, backend: Backend, ranks: Ranks, num_blocks: int) -> None:
        text = self._text = model.text
        self._model, self._backend, self._ranks = model, backend, ranks
        self.cache = KVCache(text.layers, num_blocks, model.kv_heads, text.head_dim, model.dtype)
        self._kept: dict[int, _Inputs] = {}

    def warm_up(self, step: Callable[[Sequence[Chunk]], object]) -> None:
        """Touches every weight and measures the machine."""
        step([Chunk([0], 0, [0], Sampling(temperature=1.0))])
        tokens = min(BLOCK_SIZE, self._text.max_positions)
        chunks = [Chunk([0] * tokens, 0, [0])] * (SLICE_ROWS // tokens)
        inputs = self._allocate(tokens * len(chunks), len(chunks), tokens)
        inputs.paging.load_causal(chunks, self.cache)

        def first_layer() -> None:
            """All layers are alike. It has no collective, so no wait for a rank is measured."""
            self._model.transformer(inputs.x.fill_(1), self.cache.layers[:1], inputs.paging)

        with self._backend.turn(TimeSlice.BRIEF):
            self._backend.pace.calibrate(first_layer, _CALIBRATION_RUNS)

    def collectives(self, sequences: int, rows: int, wanted: int) -> Iterator[Collective]:
        """The transformer's, in a call with so many rows, of which so many are wanted."""
        return self._model.transformer.collectives(rows, wanted)

    def __call__(self, chunks: Sequence[Chunk], rows: int, wanted: list[int]) -> Tensor:
        """The hidden states of the `wanted` rows."""
        inputs = self._load(chunks, rows)
        transformer, x = self._model.transformer, inputs.x
        arguments = (x, self.cache.layers, inputs.paging, inputs.rotary)
        # A recording holds the back end's operations alone, and so no collective.
        replays = rows in self._kept and self._ranks.size == 1
        if not replays or transformer.cuts_attention(inputs.paging):
            return transformer(*arguments, torch.tensor(wanted, dtype=torch.int64), self._ranks)
        if inputs.replay is None:
            inputs.replay = self._backend.replayable(lambda: transformer(*arguments))
        inputs.replay()
        return x if len(wanted) == len(x) else x[wanted]

    def _load(self, chunks: Sequence[Chunk], rows: int) -> _Inputs:
        if rows in self._kept:
            inputs = self._kept[rows]
        else:
            self._kept = {size: kept for size, kept in self._kept.items() if size <= _KEPT_ROWS}
            if rows <= max(_KEPT_ROWS, len(chunks)):
                inputs = self._kept[rows] = self._allocate(rows, rows, self._text.max_positions)
            else:
                longest = max(chunk.end for chunk in chunks)
                inputs = self._allocate(rows, len(chunks), longest)
        inputs.paging.load_causal(chunks, self.cache)
        self._model.rotary(chunks, inputs.paging.rows[:, 0], inputs.rotary)
        self._model.embed(chunks, inputs.x)
        self._ranks.all_reduce(inputs.x)
        return inputs

    def _allocate(self, rows: int, sequences: int, longest: int) -> _Inputs:
        return _Inputs(
            torch.empty(rows, self._text.hidden),
            torch.empty(rows, self._text.head_dim),
            Paging.empty(rows, sequences * -(-longest // BLOCK_SIZE)),
        )
