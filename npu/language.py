"""The language model as an engine sees it: chunks in, tokens out, and KV that can be moved."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from npu.backends.choice import choose_backend
from npu.batch import Chunk, Draw, Sampling
from npu.head import Head
from npu.models.decoder import Decoder
from npu.pace import SLICE_ROWS
from npu.paging import KVCache, Paging
from npu.ranks import ALONE, Collective, Ranks
from npu.shard import Shard
from npu.spec import BLOCK_SIZE, ModelSpec
from npu.weights import Checkpoint

# A step of up to this many rows is recorded and replayed. In a larger one, Python's share is small.
_MAX_REPLAYED_ROWS = 32


@dataclass(slots=True)
class _Inputs:
    """A step's tensors. A small step's are kept, and refilled for the next of its size."""

    x: Tensor
    rotary: Tensor
    paging: Paging
    replay: Callable[[], object] | None = None


class LanguageRunner:
    """Loads the language weights alone. To be called from one thread at a time.

    `block_size` can be left out: it must be `npu.spec.BLOCK_SIZE`. Raises ModelError if the
    checkpoint does not match `spec`.

    With several `ranks` it holds one rank's shard. They all warm up and step together: rank 0 with
    the chunks, and the others with those of their Outlines.
    """

    def __init__(
        self,
        spec: ModelSpec,
        *,
        num_blocks: int,
        block_size: int = BLOCK_SIZE,
        tick: Callable[[str], None],
        backend: str | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        if block_size != BLOCK_SIZE:
            raise ValueError(f"blocks hold {BLOCK_SIZE} tokens, not {block_size}")
        text = self._text = spec.text
        self._dtype: torch.dtype = getattr(torch, spec.dtype)
        self._backend = choose_backend(backend or spec.kernels, spec.dtype, tick)
        self.description = self._backend.description
        shards = [Shard.of(spec, rank, ranks.size) for rank in range(ranks.size)]
        shard, self._ranks = shards[ranks.rank], ranks
        weights = Checkpoint(spec, tick, without=spec.vision_tensors)
        self._model = Decoder(spec, shard, weights, self._backend)
        weights.finish()
        self._kv_heads, kv_heads = shard.kv_heads, len(shard.kv_heads)
        self._cache = KVCache(text.layers, num_blocks, kv_heads, text.head_dim, self._dtype)
        self._kept: dict[int, _Inputs] = {}
        self._head = Head(self._model.head, self._backend, ranks, [len(s.vocab) for s in shards])

    def warm_up(self) -> None:
        """Touches every weight and measures the machine. Overwrites block 0."""
        self.step([Chunk([0], 0, [0], Sampling(temperature=1.0))])
        tokens = min(BLOCK_SIZE, self._text.max_positions)
        chunks = [Chunk([0] * tokens, 0, [0])] * (SLICE_ROWS // tokens)
        self._backend.pace.calibrate(lambda: self.step(chunks))

    def step(self, chunks: Sequence[Chunk]) -> list[Draw | None]:
        """One forward pass, and a Draw for each chunk that has `sampling`, in order.

        None stands for a draw whose mask was not ready; its last token can be stepped again.
        A chunk that fits neither its blocks nor the model raises before any KV is written.
        Whatever one rank raises, rank 0 raises too, and the ranks can go on with the next step.
        """
        if not chunks:
            return []
        wanted: list[int] = []
        rows = 0
        for chunk in chunks:
            if chunk.scoring is not None:
                wanted += range(rows, rows + len(chunk.scoring.targets))
            rows += len(chunk.tokens)
            if chunk.sampling is not None:
                wanted.append(rows - 1)
        with self._ranks.step(self._collectives(chunks, rows, len(wanted))):
            return self._head(self._forward(self._load(chunks, rows), wanted), chunks)

    def read_kv(
        self, blocks: Sequence[int], start: int, end: int, heads: range | None = None
    ) -> memoryview:
        """A copy of tokens [start, end), as flat [heads, layers, 2, tokens, head_dim].

        `heads` are numbered as in the whole model. By default they are all that this rank holds.
        """
        return self._cache.read(blocks, start, end, self._place_of(heads))

    def write_kv(
        self,
        blocks: Sequence[int],
        start: int,
        end: int,
        data: memoryview,
        heads: range | None = None,
    ) -> None:
        """The inverse of `read_kv`."""
        self._cache.write(blocks, start, end, data, self._place_of(heads))

    def _place_of(self, heads: range | None) -> slice:
        own = self._kv_heads
        heads = own if heads is None else heads
        if not own.start <= heads.start < heads.stop <= own.stop:
            raise ValueError(f"this rank holds the KV heads {own}, not {heads}")
        return slice(heads.start - own.start, heads.stop - own.start)

    def _collectives(self, chunks: Sequence[Chunk], rows: int, wanted: int) -> Iterator[Collective]:
        yield Collective("all_reduce", rows, self._text.hidden)
        yield from self._model.transformer.collectives(rows, wanted)
        yield from self._head.collectives(chunks)

    def _load(self, chunks: Sequence[Chunk], rows: int) -> _Inputs:
        longest = max(chunk.start + len(chunk.tokens) for chunk in chunks)
        if longest > self._text.max_positions:
            raise ValueError(f"{longest} tokens exceed the model's {self._text.max_positions}")
        if rows > _MAX_REPLAYED_ROWS:
            inputs = self._allocate(rows, len(chunks), longest)
        elif rows in self._kept:
            inputs = self._kept[rows]
        else:
            inputs = self._kept[rows] = self._allocate(rows, rows, self._text.max_positions)

        inputs.paging.load_causal(chunks, self._cache)
        self._model.rotary(chunks, inputs.paging.rows[:, 0], inputs.rotary)
        tokens = np.array([token for chunk in chunks for token in chunk.tokens], np.int64)
        self._model.embed(torch.from_numpy(tokens), inputs.x)
        row = 0
        for chunk in chunks:
            for offset, data in chunk.embeddings:
                image = torch.frombuffer(data, dtype=self._dtype).view(-1, self._text.hidden)
                if not 0 <= offset <= len(chunk.tokens) - len(image):
                    raise ValueError(f"{len(image)} embedding rows at {offset} overrun their chunk")
                inputs.x[row + offset : row + offset + len(image)] = image
            row += len(chunk.tokens)
        self._ranks.all_reduce(inputs.x)
        return inputs

    def _allocate(self, rows: int, sequences: int, longest: int) -> _Inputs:
        return _Inputs(
            torch.empty(rows, self._text.hidden),
            torch.empty(rows, self._text.head_dim),
            Paging.empty(rows, sequences * -(-longest // BLOCK_SIZE)),
        )

    def _forward(self, inputs: _Inputs, wanted: list[int]) -> Tensor:
        """The hidden states of the `wanted` rows."""
        transformer, x = self._model.transformer, inputs.x
        arguments = (x, self._cache.layers, inputs.paging, inputs.rotary)
        # A recording holds the back end's operations alone, and so no collective.
        is_small = len(x) <= _MAX_REPLAYED_ROWS and self._ranks.size == 1
        if not is_small or transformer.cuts_attention(inputs.paging):
            return transformer(*arguments, torch.tensor(wanted, dtype=torch.int64), self._ranks)
        if inputs.replay is None:
            inputs.replay = self._backend.replayable(lambda: transformer(*arguments))
        inputs.replay()
        return x if len(wanted) == len(x) else x[wanted]
