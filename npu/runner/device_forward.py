"""A step's forward pass on an accelerator. The host only launches it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from npu.backends.accelerator import Accelerator
from npu.batch import Chunk, LogitsConstraints, Sampling, Scoring
from npu.distributed.ranks import Collective, Ranks
from npu.models.decoder import Decoder
from npu.runner.device_cache import DeviceCache
from npu.runner.device_paging import Batch, Span
from npu.runner.graphs import Graphs, spare_blocks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Steps:
    """The largest steps that the engine will ask for, and whether to capture the small ones."""

    max_tokens: int = 512
    max_sequences: int = 256
    graphs: bool = False


class DeviceForward:
    def __init__(
        self, model: Decoder, backend: Accelerator, ranks: Ranks, num_blocks: int, steps: Steps
    ) -> None:
        text = self._text = model.text
        self._model, self._backend, self._ranks = model, backend, ranks
        self._num_blocks, self._steps = num_blocks, steps
        spare = spare_blocks(backend.block_size) if steps.graphs else 0
        self.cache = DeviceCache(
            backend, text.layers, num_blocks, model.kv_heads, text.head_dim, spare
        )
        self._collectives = len(list(model.transformer.collectives(1, 1)))
        self._graphs = Graphs(backend, ranks, text, num_blocks, self._transform)

    def warm_up(self, step: Callable[[Sequence[Chunk]], object]) -> None:
        """Steps of every kind and the largest, so that no request is the first to compile one."""
        size, limits = self._backend.block_size, self._steps
        left, first, prompts = limits.max_tokens, 0, []
        while count := min(left, self._text.max_positions, (self._num_blocks - first) * size):
            blocks = list(range(first, first - (-count // size)))
            prompts.append(Chunk([i % self._text.vocab for i in range(count)], 0, blocks))
            left, first = left - count, first + len(blocks)
        step(prompts)
        sampling = Sampling(temperature=1.0, top_p=0.9, top_k=50, top_logprobs=1)
        step([Chunk([0, 0], 0, [0], sampling)])
        step([_with_every_rule()])
        for count in sorted({1, min(2, self._most_sequences), self._most_sequences}):
            step([Chunk([0], 0, [block], sampling) for block in range(count)])
        self.cache.try_moving()

    def capture_graphs(self) -> None:
        """If this raises, as it does unless every graph agrees with eager, there are none."""
        if not self._steps.graphs:
            return
        backend = self._backend
        is_fused = "paged_attention" not in backend.replaced and type(backend) is not Accelerator
        if not self._ranks.all_agree(is_fused):
            log.warning("engine.graphs has no effect, since plain attention cannot be captured")
        else:
            self._graphs.capture(self._most_sequences, self._compare)
            backend.description += "; decode graphs"

    def collectives(self, sequences: int, rows: int, wanted: int) -> Iterator[Collective]:
        rows = (rows == sequences and self._graphs.size_for(rows)) or rows
        return self._model.transformer.collectives(rows, rows)

    def __call__(self, chunks: Sequence[Chunk], rows: int, wanted: list[int]) -> Tensor:
        """The hidden states of the `wanted` rows."""
        x, rotary, spans = self._load(chunks, rows)
        if rows == len(chunks) and self._graphs.size_for(rows):
            with self._ranks.unplanned(instead_of=self._collectives):
                x = self._graphs.replay(x, rotary, spans)
        else:
            self._transform(x, rotary, self._batch(spans))
        if len(wanted) == rows:
            return x
        return x.index_select(0, self._backend.upload(torch.tensor(wanted))) if wanted else x[:0]

    @property
    def _most_sequences(self) -> int:
        return min(self._steps.max_sequences, self._steps.max_tokens, self._num_blocks)

    def _load(self, chunks: Sequence[Chunk], rows: int) -> tuple[Tensor, Tensor, list[Span]]:
        spans: list[Span] = []
        for chunk in chunks:
            end = chunk.end
            if not 0 <= chunk.start < end:
                raise ValueError(f"a chunk cannot cover tokens [{chunk.start}, {end})")
            spans.append((chunk.start, end, self.cache.blocks_for(chunk.blocks, 0, end)))
        indexes = np.concatenate([np.arange(start, end, dtype=np.int32) for start, end, _ in spans])
        rotary = torch.empty(rows, self._text.head_dim)
        self._model.rotary(chunks, torch.from_numpy(indexes), rotary)
        x = self._backend.empty(rows, self._text.hidden)
        self._model.embed(chunks, x)
        self._ranks.all_reduce(x)
        return x, self._backend.upload(rotary), spans

    def _batch(self, spans: list[Span]) -> Batch:
        backend = self._backend
        return Batch.of(spans, backend.block_size, self._text.head_dim, backend.upload)

    def _transform(self, x: Tensor, rotary: Tensor, batch: Batch) -> None:
        self._model.transformer(x, self.cache.layers, batch, rotary, ranks=self._ranks)

    def _compare(self, rows: int) -> tuple[Tensor, Tensor]:
        """A graph's result and eager's, at other lengths than it was captured with."""
        size = min(self._backend.block_size, self._text.max_positions)
        chunks = [Chunk([i % self._text.vocab], size - 1 - i % size, [i]) for i in range(rows)]
        x, rotary, spans = self._load(chunks, rows)
        replayed = self._graphs.replay(x, rotary, spans)
        self._transform(x, rotary, self._batch(spans))
        return self._backend.download(replayed), self._backend.download(x)


def _with_every_rule() -> Chunk:
    """Its draw takes operators that plain ones do not. One that is missing is to fail the start."""
    sampling = Sampling(
        temperature=1.0, min_p=0.1, presence_penalty=1.0, repetition_penalty=2.0, logit_bias={0: 1}
    )
    rules = LogitsConstraints([0, 0], generated=1, banned=[0], mask=lambda: b"\x03")
    return Chunk([0, 0], 0, [0], sampling, rules=rules, scoring=Scoring([0]))
