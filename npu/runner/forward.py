"""A step's forward pass on any device: it fills the inputs, and runs or replays the layers."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from npu.backends.base import Backend
from npu.batch import Chunk, Steps
from npu.distributed.ranks import Collective, Ranks
from npu.models.decoder import Decoder
from npu.runner.attention_metadata import Span
from npu.runner.graphs import DecodeGraphs, Graphs, GraphsOnDemand, StepInputs
from npu.runner.kv_cache import CacheShape


class Forward:
    def __init__(
        self, model: Decoder, backend: Backend, ranks: Ranks, num_blocks: int, steps: Steps
    ) -> None:
        text = self._text = model.text
        self._model, self._backend, self._ranks = model, backend, ranks
        graphs = GraphsOnDemand if backend.captures_on_demand else DecodeGraphs
        self._graphs: Graphs = graphs(model, backend, ranks, num_blocks, steps, self._transform)
        shape = (text.layers, num_blocks, model.kv_heads, text.head_dim, model.dtype)
        self.cache = backend.new_kv_cache(CacheShape(*shape, self._graphs.spare_blocks))

    def __call__(self, chunks: Sequence[Chunk], rows: int, wanted: list[int]) -> Tensor:
        """The hidden states of the `wanted` rows. They last until the next call."""
        spans = self.spans_of(chunks)
        if graph := self._graphs.find(spans, rows):
            self._fill(graph.inputs, chunks, rows)
            x = _first(rows, self._graphs.replay(graph))
        else:
            inputs = self._fill(StepInputs.of(spans, self._text, self._backend), chunks, rows)
            if self._backend.attends_row_by_row:
                return self._transform(inputs, torch.tensor(wanted, dtype=torch.int64))
            x = self._transform(inputs)
        if len(wanted) == rows:
            return x
        return x.index_select(0, self._backend.upload(torch.tensor(wanted))) if wanted else x[:0]

    def collectives(self, sequences: int, rows: int, wanted: int) -> Iterator[Collective]:
        """The layers', in a call with so many rows, of which so many are wanted."""
        rows = self._graphs.padded_rows(sequences, rows)
        last = wanted if self._backend.attends_row_by_row else rows
        return self._model.transformer.collectives(rows, last)

    def capture_graphs(self) -> None:
        """If this raises, as it does unless every graph agrees with eager, there are none."""
        self._graphs.capture(self._replayed_and_eager)

    def spans_of(self, chunks: Sequence[Chunk]) -> list[Span]:
        """Raises ValueError for a chunk that does not fit its blocks."""
        spans: list[Span] = []
        for chunk in chunks:
            end = chunk.end
            if not 0 <= chunk.start < end:
                raise ValueError(f"a chunk cannot cover tokens [{chunk.start}, {end})")
            spans.append((chunk.start, end, self.cache.blocks_for(chunk.blocks, 0, end)))
        return spans

    def _fill(self, inputs: StepInputs, chunks: Sequence[Chunk], rows: int) -> StepInputs:
        x, rotary = _first(rows, inputs.x), _first(rows, inputs.rotary)
        angles = self._model.rotary(chunks, _first(rows, inputs.metadata.positions))
        rotary.copy_(self._backend.upload(angles))
        self._model.embed(chunks, x)
        self._ranks.all_reduce(x)
        return inputs

    def _transform(self, inputs: StepInputs, wanted: Tensor | None = None) -> Tensor:
        x, rotary, metadata = inputs
        return self._model.transformer(x, self.cache.layers, metadata, rotary, wanted, self._ranks)

    def _replayed_and_eager(self, chunks: Sequence[Chunk]) -> tuple[Tensor, Tensor]:
        spans, rows = self.spans_of(chunks), len(chunks)
        graph = self._graphs.find(spans, rows)
        assert graph is not None
        self._fill(graph.inputs, chunks, rows)
        graph.replay(graph.inputs.metadata)
        replayed = self._backend.download(graph.result[:rows])
        inputs = self._fill(StepInputs.of(spans, self._text, self._backend), chunks, rows)
        return replayed, self._backend.download(self._transform(inputs))


def _first(rows: int, tensor: Tensor) -> Tensor:
    """Without the rows that pad a graph. A needless view costs as much as a small kernel."""
    return tensor if tensor.shape[0] == rows else tensor[:rows]
