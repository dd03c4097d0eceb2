"""Decode steps as device graphs: one launch in place of hundreds.

A graph fixes its tensors' shapes and addresses. So there is one for each of a few sizes, and a
step is copied into the next larger one's inputs, and padded with sequences in spare blocks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from npu.backends.accelerator import Accelerator
from npu.backends.self_test.findings import Disagreement, require_close
from npu.config.spec import TextSpec
from npu.distributed.ranks import Ranks
from npu.platform.errors import is_lasting
from npu.runner.device_paging import Batch, Span

SIZES = (1, 2, 4, 8, 16, 32)


def spare_blocks(block_size: int) -> int:
    return -(-SIZES[-1] // block_size)


@dataclass(frozen=True)
class _Graph:
    x: Tensor
    rotary: Tensor
    batch: Batch
    replay: Callable[[Batch], None]


class Graphs:
    """`transform(x, rotary, batch)` works in place on `x`. Spare blocks follow `num_blocks`."""

    def __init__(
        self,
        backend: Accelerator,
        ranks: Ranks,
        text: TextSpec,
        num_blocks: int,
        transform: Callable[[Tensor, Tensor, Batch], None],
    ) -> None:
        self._backend, self._text, self._transform = backend, text, transform
        self._ranks, size = ranks, backend.block_size
        self._width = min(-(-text.max_positions // size), num_blocks)
        self._padding: list[Span] = [
            (i % size, i % size + 1, [num_blocks + i // size]) for i in range(SIZES[-1])
        ]
        self._graphs: dict[int, _Graph] = {}

    def capture(self, most_rows: int, compare: Callable[[int], tuple[Tensor, Tensor]]) -> None:
        """`compare(rows)` gives the result of a replay, and what it should be."""
        # The largest first, so that the others fit in the memory that it leaves to the pool.
        sizes = [size for size in reversed(SIZES) if size // 2 < most_rows]
        try:
            for size in sizes:
                self._graphs[size] = self._capture(size)
                with self._ranks.unplanned():
                    results = compare(size // 2 + 1)
                with self._on_every_rank():
                    require_close(*results, self._backend.dtype)
        except Exception:
            self._graphs.clear()
            raise

    def size_for(self, rows: int) -> int | None:
        return min((size for size in self._graphs if size >= rows), default=None)

    def replay(self, x: Tensor, rotary: Tensor, spans: list[Span]) -> Tensor:
        """The result lasts until the next replay, which must not begin before this has finished."""
        rows = len(spans)
        size = self.size_for(rows)
        assert size is not None
        graph = self._graphs[size]
        graph.x[:rows].copy_(x)
        if rows < size:
            graph.x[rows:].zero_()  # or else their last results would grow without bound
        graph.rotary[:rows].copy_(rotary)
        graph.batch.refill(self._batch(spans + self._padding[: size - rows]))
        self._backend.pace.mark("the decode graph")
        graph.replay(graph.batch)
        return graph.x[:rows]

    def _capture(self, size: int) -> _Graph:
        backend = self._backend
        x = backend.empty(size, self._text.hidden).zero_()
        rotary = torch.zeros(size, self._text.head_dim, device=backend.device)
        batch = self._batch(self._padding[:size])
        with self._ranks.unplanned():
            self._transform(x, rotary, batch)  # whatever compiles or allocates once does so now
            backend.pace.finish("capture")
        with self._on_every_rank(), self._ranks.unplanned(launches=False), backend.pace.capturing():
            replay = backend.capture(lambda: self._transform(x, rotary, batch))
        return _Graph(x, rotary, batch, replay)

    @contextmanager
    def _on_every_rank(self) -> Iterator[None]:
        """If it raises on one rank, it does on all: they must have the same graphs."""
        try:
            yield
        except Exception as error:
            if not is_lasting(error):
                self._ranks.all_agree(False)
            raise
        if not self._ranks.all_agree(True):
            raise Disagreement("it failed on another rank")

    def _batch(self, spans: list[Span]) -> Batch:
        backend = self._backend
        return Batch.of(spans, backend.block_size, self._text.head_dim, backend.upload, self._width)
