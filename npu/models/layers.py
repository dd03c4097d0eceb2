"""What the families share: paced projections, and the pre-norm transformer built from them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor

from npu.backends.base import Backend, Linear, Norm
from npu.distributed.ranks import ALONE, Collective, Ranks
from npu.runner.attention_metadata import AttentionMetadata

_ATTENTION_ROWS = 16  # attention is cut at multiples of this


class Dense:
    """A Linear that is ready to run, in slices where it would outlast a tick."""

    def __init__(self, backend: Backend, linear: Linear) -> None:
        self.outputs = linear.outputs
        self._flops_per_row = linear.flops_per_row
        self._kernel = backend.prepare(linear)
        self._backend, self._pace = backend, backend.pace

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        count = x.shape[0]
        if out is None:
            out = self._backend.empty(count, self.outputs)
        for rows in self._pace.slices(count, self._flops_per_row):
            if rows == slice(0, count):  # as a rule, and a view costs as much as a small kernel
                self._kernel(x, out)
            else:
                self._kernel(x[rows], out[rows])
        return out


@dataclass(frozen=True, slots=True)
class Block:
    label: str
    qkv: Dense
    output: Dense
    up: Dense
    down: Dense
    # Of each query and key head, before they are rotated.
    head_norm: Norm | None = None

    @classmethod
    def of(
        cls, label: str, backend: Backend, *linears: Linear, head_norm: Norm | None = None
    ) -> "Block":
        qkv, output, up, down = (Dense(backend, linear) for linear in linears)
        if head_norm is not None:
            head_norm = Norm(backend.place(head_norm.weight), None, head_norm.eps)
        return cls(label, qkv, output, up, down, head_norm)


class Transformer:
    def __init__(self, backend: Backend, blocks: Iterable[Block], attention_width: int) -> None:
        self._backend = backend
        self._blocks = list(blocks)
        self._attention_width = attention_width

    def __call__(
        self,
        x: Tensor,
        cache: Iterable[Tensor],
        metadata: AttentionMetadata,
        rotary: Tensor | None = None,
        wanted: Tensor | None = None,
        ranks: Ranks = ALONE,
    ) -> Tensor:
        """Runs in place on `x`, through as many blocks as `cache` has layers.

        Given `wanted`, returns those rows alone; the others stop once their last KV is stored.
        """
        first, last = self._blocks[0], self._blocks[-1]
        widths = (first.qkv.outputs, self._attention_width, first.up.outputs)
        qkv, attended, inner = (self._backend.empty(len(x), width) for width in widths)
        for block, pages in zip(self._blocks, cache, strict=False):
            self._backend.pace.mark(block.label)
            self._store(block, block.qkv(x, qkv), rotary, pages, metadata)
            if block is last and wanted is not None:
                x, qkv, metadata = x[wanted], qkv[wanted], metadata.select(wanted)
                attended, inner = attended[: len(x)], inner[: len(x)]
            for rows in self._backend.pace.slices(len(x), self._flops(metadata), _ATTENTION_ROWS):
                self._backend.attend(qkv[rows], pages, metadata.select(rows), attended[rows])
            _add(block.output, attended, x, ranks)
            _add(block.down, block.up(x, inner), x, ranks)
        return x

    def collectives(self, rows: int, wanted: int) -> Iterator[Collective]:
        """Those of a call with so many rows, of which so many are wanted."""
        for block in self._blocks:
            if count := wanted if block is self._blocks[-1] else rows:
                yield from [Collective("all_reduce", count, block.down.outputs)] * 2

    @property
    def collective_count(self) -> int:
        """Of a call in which every row is wanted."""
        return 2 * len(self._blocks)

    def cuts_attention(self, metadata: AttentionMetadata) -> bool:
        """If it does not, the operations of a call depend on the number of rows alone."""
        uncut = self._backend.pace.slice_rows(self._flops(metadata), _ATTENTION_ROWS)
        return len(metadata.rows) > uncut

    def _store(
        self,
        block: Block,
        qkv: Tensor,
        rotary: Tensor | None,
        pages: Tensor,
        metadata: AttentionMetadata,
    ) -> None:
        if len(qkv) > (at_once := self._backend.pace.rows_at_once):
            for start in range(0, len(qkv), at_once):
                rows = slice(start, start + at_once)
                turns = None if rotary is None else rotary[rows]
                self._store(block, qkv[rows], turns, pages, metadata.select(rows))
                self._backend.pace.mark(block.label)
            return
        if block.head_norm is not None:
            self._backend.normalize_heads(qkv, block.head_norm)
        self._backend.store_kv(qkv, rotary, pages, metadata)

    def _flops(self, metadata: AttentionMetadata) -> int:
        return 4 * self._attention_width * metadata.cost


def _add(residual: Dense, inputs: Tensor, x: Tensor, ranks: Ranks) -> None:
    """Adds every rank's share of the projection to `x`, which rank 0 alone brings to the sum."""
    if ranks.rank:
        x.zero_()
    residual(inputs, x)
    if len(x):
        ranks.all_reduce(x)
