"""Steps that are captured once and then replayed: one call in place of hundreds.

A graph fixes the shapes and addresses of its tensors. The CPU captures one for any small step when
it is first needed. A card's take long to capture, so it captures a few sizes of decode step at the
start, and pads a step to the next size with sequences in spare blocks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from npu.backends.base import Backend, Replay
from npu.backends.self_test.findings import Disagreement, require_close
from npu.batch import Batch, Chunk, Steps
from npu.config.spec import TextSpec
from npu.distributed.ranks import Ranks
from npu.kept.scratch import TRIAL_SPAN
from npu.models.decoder import Decoder
from npu.platform.errors import is_lasting
from npu.runner.attention_metadata import AttentionMetadata, SlotSpans
from npu.runner.block_tables import BlockTables
from npu.runner.state_cache import StateMetadata

# The CPU keeps every graph of up to so many rows. Of larger decode steps it keeps only the latest,
# since each holds its activations.
_KEPT_ROWS = 32

# Runs a decode step as a graph and eagerly, and gives both results on the host.
Compare = Callable[[Sequence[Chunk]], tuple[Tensor, Tensor]]


class StepInputs(NamedTuple):
    x: Tensor
    rotary: Tensor
    metadata: AttentionMetadata
    # What is added after each of the first layers. No graph has any.
    deepstack: Sequence[Tensor] = ()

    @classmethod
    def of(cls, metadata: AttentionMetadata, text: TextSpec, backend: Backend) -> Self:
        rows = len(metadata.positions)
        rotary = torch.empty(rows, text.rotary_dim, device=backend.device)
        return cls(
            rotary.new_empty(rows, text.hidden, dtype=backend.residual_dtype), rotary, metadata
        )


@dataclass(slots=True)
class Graph:
    inputs: StepInputs
    replay: Replay
    # Where a replay leaves its hidden states.
    result: Tensor


class Graphs(ABC):
    """`transform` runs the layers on a step's inputs."""

    def __init__(
        self,
        model: Decoder,
        backend: Backend,
        ranks: Ranks,
        tables: BlockTables,
        num_blocks: int,
        steps: Steps,
        transform: Callable[[StepInputs], Tensor],
    ) -> None:
        self._model, self._backend, self._ranks, self._transform = model, backend, ranks, transform
        self._num_blocks, self._steps = num_blocks, steps
        self._tables, self._width = tables, tables.width
        self._has_states = bool(model.text.states)
        self._graphs: dict[int, Graph] = {}
        self._await_replay: Callable[[], None] = lambda: None

    @property
    def spare_blocks(self) -> int:
        """How many blocks the padding needs, after those that sequences may use."""
        return 0

    def capture(self, compare: Compare) -> None:  # noqa: B027 - not all are captured in advance
        """Captures the graphs that are made at the start."""

    def padded_rows(self, sequences: int, rows: int) -> int:
        return rows

    def new_inputs(self, spans: SlotSpans, width: int = 0) -> StepInputs:
        """Given a `width`, the block table has space for that many blocks for every row."""
        text, backend = self._model.text, self._backend
        layout = (backend.block_size, text.head_dim, backend.upload)
        metadata = AttentionMetadata.of_slots(spans, *layout, width)
        if self._has_states:
            pages = self._steps.state_pages
            metadata.states = StateMetadata(metadata.query_lengths, pages, backend.upload)
        return StepInputs.of(metadata, text, backend)

    @abstractmethod
    def find(self, spans: SlotSpans, rows: int) -> Graph | None:
        """The graph for this step, with its attention metadata loaded, if there is one."""

    @abstractmethod
    def replay(self, graph: Graph) -> Tensor: ...

    def _captured(self, inputs: StepInputs) -> Graph:
        results: list[Tensor] = []

        def work() -> None:
            # A back end may run `work` again in place of a replay, which must end at one address.
            result = self._transform(inputs)
            if not results:
                results.append(result)
            elif result is not results[0]:
                results[0].copy_(result)

        replay = self._backend.capture(work)
        return Graph(inputs, replay, results[0] if results else inputs.x)


class GraphsOnDemand(Graphs):
    def find(self, spans: SlotSpans, rows: int) -> Graph | None:
        # These graphs hold the back end's own operations, and so no collective.
        if self._ranks.size > 1:
            return None
        if graph := self._graphs.get(rows):
            inputs = graph.inputs
            inputs.metadata.gather(spans)
        else:
            self._graphs = {size: each for size, each in self._graphs.items() if size <= _KEPT_ROWS}
            if rows > max(_KEPT_ROWS, len(spans.slots)):
                return None
            inputs = self.new_inputs(spans, self._width)
        if self._model.transformer.cuts_attention(inputs.metadata):
            return None
        return graph or self._graphs.setdefault(rows, self._captured(inputs))

    def replay(self, graph: Graph) -> Tensor:
        graph.replay(graph.inputs.metadata)
        return graph.result


class DecodeGraphs(Graphs):
    @property
    def spare_blocks(self) -> int:
        return -(-max(self._sizes, default=0) // self._backend.block_size)

    def capture(self, compare: Compare) -> None:
        backend = self._backend
        if not self._ranks.all_agree(bool(self._sizes) and backend.has_graphs):
            return
        try:
            # The largest first, so that the others fit in the memory that it leaves to the pool.
            for size, smaller in zip(self._sizes[::-1], [*self._sizes[-2::-1], 0], strict=True):
                self._graphs[size] = self._capture(size)
                with self._ranks.unplanned():
                    results = compare(self._trial(smaller + 1))
                with self._on_every_rank():
                    require_close(*results, backend.dtype)
        except Exception:
            self._graphs.clear()
            raise
        backend.description += "; decode graphs"

    def padded_rows(self, sequences: int, rows: int) -> int:
        return self._size_for(sequences, rows) or rows

    def find(self, spans: SlotSpans, rows: int) -> Graph | None:
        if not (size := self._size_for(len(spans.slots), rows)):
            return None
        graph = self._graphs[size]
        graph.inputs.metadata.gather(self._tables.padded(spans, size))
        if rows < size:
            graph.inputs.x[rows:].zero_()  # or the padding rows' values would grow without bound
        return graph

    def replay(self, graph: Graph) -> Tensor:
        """Waits for the last replay first, since Ascend updates a graph's lengths in place.

        The card is then still busy with that step's logits.
        """
        with self._ranks.unplanned(instead_of=self._model.transformer.collective_count):
            self._backend.pace.mark("the decode graph")
            self._await_replay()
            graph.replay(graph.inputs.metadata)
        self._await_replay = self._backend.pace.checkpoint("logits")
        return graph.result

    @property
    def _sizes(self) -> list[int]:
        """Powers of two, and from 128 on also the sizes halfway. Ascend can hold few graphs."""
        steps = self._steps
        most = min(steps.max_sequences, steps.max_tokens, self._num_blocks)
        powers = [1 << i for i in range(most.bit_length())]
        sizes = {*powers, *(size * 3 // 2 for size in powers if size >= 128), most}
        return sorted(size for size in sizes if size <= most and steps.graphs)

    def _size_for(self, sequences: int, rows: int) -> int | None:
        return min((size for size in self._graphs if size >= rows == sequences), default=None)

    def _trial(self, rows: int) -> list[Chunk]:
        """A trial step with other lengths than the capture's. Its first sequence spans blocks.

        It takes the cache's last blocks, in which each sequence writes to a place of its own.
        """
        text, size = self._model.text, self._backend.block_size
        ends = [min(size - i % size, text.max_positions) for i in range(rows)]
        last = range(self._num_blocks)[::-1]
        chunks = [Chunk([i % text.vocab], end - 1, [last[i // size]]) for i, end in enumerate(ends)]
        blocks = [last[0], *last[-(-rows // size) :][:TRIAL_SPAN]]
        chunks[0] = Chunk([0], min(len(blocks) * size, text.max_positions) - 1, blocks)
        return chunks

    def _capture(self, size: int) -> Graph:
        backend, width = self._backend, min(self._width, self._num_blocks)
        inputs = self.new_inputs(self._tables.padded(self._tables.spans(Batch()), size), width)
        inputs.x.zero_()
        inputs.rotary.zero_()
        with self._ranks.unplanned():
            self._transform(inputs)  # whatever compiles or allocates once does so now
            backend.pace.finish("capture")
        with self._on_every_rank(), self._ranks.unplanned(launches=False), backend.pace.capturing():
            return self._captured(inputs)

    @contextmanager
    def _on_every_rank(self) -> Iterator[None]:
        """If the block raises on one rank, it raises on all: they must have the same graphs."""
        try:
            yield
        except Exception as error:
            if not is_lasting(error):
                self._ranks.all_agree(False)
            raise
        if not self._ranks.all_agree(True):
            raise Disagreement("it failed on another rank")
