"""A step's forward pass on any device: it fills the inputs, and runs or replays the layers."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from npu.backends.base import Backend
from npu.batch import SPECULATIVE_ROWS, Batch, Chunk, Grid, Steps, require_in_vocabulary
from npu.config.cache_spec import RESERVED_PAGES, PagedKv
from npu.distributed.ranks import Collective, Ranks
from npu.models.decoder import Decoder
from npu.models.positions import lag, positions
from npu.runner.attention_metadata import SlotSpans
from npu.runner.block_tables import BlockTables
from npu.runner.graphs import DecodeGraphs, Graphs, GraphsOnDemand, StepInputs
from npu.runner.kv_cache import Allocate, CacheShape
from npu.runner.state_cache import StateCache


class Forward:
    def __init__(
        self,
        model: Decoder,
        backend: Backend,
        ranks: Ranks,
        num_blocks: int,
        steps: Steps,
        allocate: Allocate | None,
    ) -> None:
        """Without `allocate` it has no caches, and the caller sets its `layers`."""
        text = self._text = model.text
        self._model, self._backend, self._ranks = model, backend, ranks
        slots = steps.max_sequences
        tables = self._tables = BlockTables(
            slots, num_blocks, backend.block_size, text.max_positions, backend.upload
        )
        # For M-RoPE: each slot's images, and how far positions lag behind indexes after them.
        self._grids: list[Sequence[Grid]] = [()] * slots
        self._lags = np.zeros(slots, np.int32)
        graphs = GraphsOnDemand if backend.captures_on_demand else DecodeGraphs
        self._graphs: Graphs = graphs(
            model, backend, ranks, tables, num_blocks, steps, self._transform
        )
        self.collectives = lru_cache(8)(self._collectives)
        # Whether the rows that are not wanted leave the last layer early.
        self._drops_rows = backend.attends_row_by_row
        self.states: StateCache | None = None
        if allocate is not None:
            self._allocate_caches(num_blocks, steps, allocate)

    def _allocate_caches(self, num_blocks: int, steps: Steps, allocate: Allocate) -> None:
        model, backend, text, states = self._model, self._backend, self._text, self._text.states
        paged_layers = len(text.caches) - len(states)
        shape = (paged_layers, num_blocks, model.kv_heads, text.head_dim, model.dtype)
        self.cache = backend.new_kv_cache(CacheShape(*shape, self._graphs.spare_blocks), allocate)
        if states:
            heads = model.shard.share(states[0].key_heads)
            size = (
                len(states),
                steps.state_pages + RESERVED_PAGES,
                len(heads),
                states[0].head_floats,
            )
            pages = allocate("states", size, torch.float32, backend.device)
            self.states = StateCache(pages, heads, backend.pace)
        paged, recurrent = iter(self.cache.layers), iter(self.states.layers if self.states else ())
        # What each layer keeps of the sequences.
        self.layers = [next(paged if isinstance(c, PagedKv) else recurrent) for c in text.caches]

    def __call__(self, batch: Batch, last_tokens: Tensor | None, wanted: list[int]) -> Tensor:
        """The hidden states of the `wanted` rows. They last until the next call.

        `last_tokens` are those of the rows that decode, on the device. Only rank 0 has them.
        """
        spans, rows = self._update_slots(batch), batch.rows
        tokens = self._tokens(batch, last_tokens)
        if graph := self._graphs.find(spans, rows):
            inputs = self._fill(graph.inputs, batch, spans, tokens)
            # Only rank 0 knows whether a prompt needs DeepStack, so no rank replays a prompt.
            is_eager = batch.prompts and self._text.deepstack_layers
            x = _first(rows, self._transform(inputs) if is_eager else self._graphs.replay(graph))
        else:
            inputs = self._fill(self._graphs.new_inputs(spans), batch, spans, tokens)
            if self._drops_rows:
                return self._transform(inputs, torch.tensor(wanted, dtype=torch.int64))
            x = self._transform(inputs)
        self._after_layers(batch, inputs, x)
        if len(wanted) == rows:
            return x
        return x.index_select(0, self._backend.upload(torch.tensor(wanted))) if wanted else x[:0]

    def capture_graphs(self) -> None:
        """Captures the graphs. If any disagrees with eager execution, it raises and keeps none."""
        try:
            self._graphs.capture(self._replayed_and_eager)
        finally:
            self.collectives.cache_clear()  # graphs pad their steps

    def _collectives(self, sequences: int, rows: int, wanted: int) -> list[Collective]:
        """The collectives of a call with `rows` rows, of which `wanted` are wanted."""
        first = [
            Collective("broadcast", rows, 1),
            Collective("all_reduce", rows, self._text.hidden),
        ]
        rows = self._graphs.padded_rows(sequences, rows)
        last = wanted if self._drops_rows else rows
        return [*first, *self._model.transformer.collectives(rows, last, self._text.hidden)]

    def _update_slots(self, batch: Batch) -> SlotSpans:
        self._tables.update(batch)
        for state in batch.assigned:
            self._grids[state.slot], self._lags[state.slot] = state.grids, lag(state.grids)
        spans = self._tables.spans(batch)
        return spans.by_row() if self._is_split(batch) else spans

    def _is_split(self, batch: Batch) -> bool:
        """A card's graphs have one row for each sequence, and a recurrent state cannot be split."""
        is_short = bool(batch.drafts) or (batch.is_draft and batch.rows <= SPECULATIVE_ROWS)
        return is_short and self.states is None and not self._backend.captures_on_demand

    def sequences(self, batch: Batch) -> int:
        """The number of sequences that attention sees."""
        return batch.rows if self._is_split(batch) else len(batch)

    def _tokens(self, batch: Batch, last_tokens: Tensor | None) -> Tensor:
        """Each row's token, as int32 on the device of every rank."""
        if self._ranks.rank:
            tokens = torch.empty(batch.rows, dtype=torch.int32, device=self._backend.device)
        else:
            parts = [] if last_tokens is None else [last_tokens]
            parts += [self._prompt_tokens(batch)] if batch.prompts else []
            tokens = parts[0] if len(parts) == 1 else torch.cat(parts)
        self._ranks.broadcast(tokens)
        return tokens

    def _prompt_tokens(self, batch: Batch) -> Tensor:
        listed = [token for chunk in batch.prompts for token in chunk.tokens]
        require_in_vocabulary(listed, self._text.vocab)
        tokens = np.array(listed, np.int32)
        for row, image in self._images(batch, 0):
            # Token 0 is in rank 0's share, so the other ranks add nothing to the image's rows.
            tokens[row : row + len(image)] = 0
        return self._backend.upload(torch.from_numpy(tokens))

    def _images(self, batch: Batch, row: int) -> Iterator[tuple[int, Tensor]]:
        """The embeddings, each with its first row, if the prompts begin at `row`."""
        shape = -1, 1 + self._text.deepstack_layers, self._text.hidden
        for chunk in batch.prompts:
            for offset, data in chunk.embeddings:
                image = torch.frombuffer(data, dtype=self._model.dtype).view(shape)
                if not 0 <= offset <= len(chunk.tokens) - len(image):
                    raise ValueError(f"{len(image)} embedding rows at {offset} overrun their chunk")
                yield row + offset, image
            row += len(chunk.tokens)

    def _fill(
        self, inputs: StepInputs, batch: Batch, spans: SlotSpans, tokens: Tensor
    ) -> StepInputs:
        rows, upload = tokens.shape[0], self._backend.upload
        x, rotary = _first(rows, inputs.x), _first(rows, inputs.rotary)
        indexes = _first(rows, inputs.metadata.positions)
        places = self._places(batch, spans) if self._text.mrope_section else indexes[:, None]
        upload(self._model.rotary(places), rotary)
        if (states := inputs.metadata.states) is not None:
            states.load(inputs.metadata.query_lengths, batch.states)
        self._model.embed(tokens, x)
        if batch.prompts and (images := list(self._images(batch, len(batch.slots)))):
            inputs = self._place_images(inputs, images)
        self._ranks.all_reduce(x)
        return inputs

    def _place_images(self, inputs: StepInputs, images: list[tuple[int, Tensor]]) -> StepInputs:
        """A row's first part takes its token's place, and the others are DeepStack's."""
        x, parts = inputs.x, None
        if layers := self._text.deepstack_layers:
            parts = x.new_zeros(len(x), 1 + layers, x.shape[1], dtype=self._model.dtype)
        for row, image in images:
            own = slice(row, row + len(image))
            x[own].copy_(self._backend.upload(image, None if parts is None else parts[own])[:, 0])
        return inputs if parts is None else inputs._replace(deepstack=parts.unbind(1)[1:])

    def _places(self, batch: Batch, spans: SlotSpans) -> Tensor:
        """Each row's time, row and column, or one number for all three if there is no prompt."""
        spans = spans.by_row() if batch.drafts else spans
        places = (spans.starts - self._lags[spans.slots])[: batch.decode_rows, None]
        if batch.prompts:
            of_prompts = [
                place
                for chunk in batch.prompts
                for place in positions(chunk.start, chunk.end, self._grids[chunk.slot])
            ]
            places = np.concatenate([places.repeat(3, axis=1), of_prompts])
        return torch.from_numpy(places.astype(np.int32))

    def _after_layers(self, batch: Batch, inputs: StepInputs, x: Tensor) -> None:
        """For a subclass that drops no rows: `x` has the hidden state of each."""

    def _transform(self, inputs: StepInputs, wanted: Tensor | None = None) -> Tensor:
        x, rotary, metadata, deepstack = inputs
        layers, ranks = self.layers, self._ranks
        return self._model.transformer(x, layers, metadata, rotary, wanted, ranks, deepstack)

    def _replayed_and_eager(self, chunks: Sequence[Chunk]) -> tuple[Tensor, Tensor]:
        batch = Batch.of(chunks)
        spans, tokens = self._update_slots(batch), self._prompt_tokens(batch)
        graph = self._graphs.find(spans, len(chunks))
        assert graph is not None
        self._fill(graph.inputs, batch, spans, tokens)
        graph.replay(graph.inputs.metadata)
        replayed = self._backend.download(graph.result[: len(chunks)])
        if self._text.experts:
            # With other padding a product rounds differently, and a row may take another expert.
            self._graphs.find(spans, len(chunks))
        inputs = graph.inputs if self._text.experts else self._graphs.new_inputs(spans)
        eager = self._transform(self._fill(inputs, batch, spans, tokens))
        return replayed, self._backend.download(_first(len(chunks), eager))


def _first(rows: int, tensor: Tensor) -> Tensor:
    """Drops the rows that pad a graph, if any: a needless view costs as much as a small kernel."""
    return tensor if tensor.shape[0] == rows else tensor[:rows]
