"""What the families share: paced projections, and the pre-norm transformer built from them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from npu.backends.base import AddNorm, Backend, Linear, Norm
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
        """The result is in `out`, if that is given."""
        if out is None:
            return self.compute(x, self._backend.empty(x.shape[0], self.outputs))
        result = self.compute(x, out)
        return out if result is out else out.copy_(result)

    def compute(self, x: Tensor, scratch: Tensor) -> Tensor:
        """The result is in `scratch`, or where the back end's operator has put it."""
        count = x.shape[0]
        result = scratch
        for rows in self._pace.slices(count, self._flops_per_row):
            if rows == slice(0, count):  # as a rule, and a view costs as much as a small kernel
                result = self._kernel(x, scratch)
            else:
                self._kernel(x[rows], scratch[rows])  # only the CPU cuts, and it writes in place
        return result


@dataclass(frozen=True, slots=True)
class Block:
    label: str
    qkv: Dense
    output: Dense
    up: Dense
    down: Dense
    # The norm of each query and key head, applied before they are rotated.
    head_norm: Norm | None = None
    # If the back end fuses adds with norms: those before `qkv` and `up`. The projections then
    # neither normalize nor add.
    add_norms: tuple[AddNorm, AddNorm] | tuple[None, None] = (None, None)

    @classmethod
    def of(
        cls,
        label: str,
        backend: Backend,
        *linears: Linear,
        head_norm: Norm | None = None,
        in_place: bool = True,
    ) -> "Block":
        """Builds a block. Unless it is `in_place`, only the Transformer's result has its output."""
        if head_norm is not None:
            head_norm = Norm(backend.place(head_norm.weight), None, head_norm.eps)
        norms = (None, None) if in_place else (linears[0].norm, linears[2].norm)
        first, second = (norm and backend.prepare_add_norm(norm) for norm in norms)
        if first and second:
            linears = tuple(replace(each, norm=None, residual=False) for each in linears)
        qkv, output, up, down = (Dense(backend, linear) for linear in linears)
        add_norms = (first, second) if first and second else (None, None)
        return cls(label, qkv, output, up, down, head_norm, add_norms)


class _Residual:
    """One call's residual stream. Each rank adds its share of a projection to it."""

    def __init__(self, x: Tensor, ranks: Ranks, defers_adds: bool) -> None:
        self._x, self._ranks = x, ranks
        self._scratch = x.new_empty(x.shape) if defers_adds else None
        # A projection's output, which the next norm will add.
        self._delta: Tensor | None = None

    def read(self, add_norm: AddNorm | None) -> Tensor:
        """The input of a projection. Without `add_norm`, that projection normalizes it."""
        if add_norm is None:
            return self._x
        normed, self._x = add_norm(self._x, self._delta)
        self._delta = None
        return normed

    def add(self, projection: Dense, inputs: Tensor) -> None:
        if self._scratch is not None:
            share = self._delta = projection.compute(inputs, self._scratch)
        else:
            if self._ranks.rank:
                self._x.zero_()  # only rank 0 contributes the stream to the sum
            share = projection(inputs, self._x)
        if len(share):
            self._ranks.all_reduce(share)

    def keep(self, rows: Tensor) -> None:
        self._x = self._x[rows]

    def total(self) -> Tensor:
        return self._x if self._delta is None else self._x + self._delta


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
        """Runs `x` through as many blocks as `cache` has layers. It may overwrite `x`.

        Given `wanted`, returns those rows alone; the others stop once their last KV is stored.
        """
        first, last = self._blocks[0], self._blocks[-1]
        widths = (first.qkv.outputs, self._attention_width, first.up.outputs)
        qkv, attended, inner = (self._backend.empty(len(x), width) for width in widths)
        residual, pace = _Residual(x, ranks, first.add_norms[0] is not None), self._backend.pace
        metadata.shared_by_layers.clear()
        marks = pace.layers_per_mark(len(x))
        for layer, (block, pages) in enumerate(zip(self._blocks, cache, strict=False)):
            if layer % marks == 0:
                pace.mark(block.label)
            heads = block.qkv.compute(residual.read(block.add_norms[0]), qkv)
            self._store(block, heads, rotary, pages, metadata)
            if block is last and wanted is not None:
                residual.keep(wanted)
                heads, metadata = heads[wanted], metadata.select(wanted)
                attended, inner = attended[: len(heads)], inner[: len(heads)]
            residual.add(block.output, self._attend(heads, pages, metadata, attended))
            residual.add(block.down, block.up.compute(residual.read(block.add_norms[1]), inner))
        return residual.total()

    def collectives(self, rows: int, wanted: int) -> Iterator[Collective]:
        """The collectives of a call with `rows` rows, of which `wanted` are wanted."""
        for block in self._blocks:
            if count := wanted if block is self._blocks[-1] else rows:
                yield from [Collective("all_reduce", count, block.down.outputs)] * 2

    @property
    def collective_count(self) -> int:
        """The number of collectives in a call in which every row is wanted."""
        return 2 * len(self._blocks)

    def cuts_attention(self, metadata: AttentionMetadata) -> bool:
        """Whether attention is cut.

        If not, a call's operations depend only on its number of rows.
        """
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

    def _attend(
        self, qkv: Tensor, pages: Tensor, metadata: AttentionMetadata, scratch: Tensor
    ) -> Tensor:
        count, result = qkv.shape[0], scratch
        for rows in self._backend.pace.slices(count, self._flops(metadata), _ATTENTION_ROWS):
            if rows == slice(0, count):
                result = self._backend.attend(qkv, pages, metadata, scratch)
            else:
                self._backend.attend(qkv[rows], pages, metadata.select(rows), scratch[rows])
        return result

    def _flops(self, metadata: AttentionMetadata) -> int:
        return 4 * self._attention_width * metadata.cost
