"""What the families share: paced projections, and a pre-norm transformer of any parts."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from npu.backends.base import AddNorm, Backend, LazyNorm, Linear, Norm
from npu.distributed.ranks import ALONE, Collective, Ranks
from npu.runner.attention_metadata import AttentionMetadata

# What a part carries from `begin` to `finish`. Each tensor has a row for each token.
Held = tuple[Tensor, ...]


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


class Call:
    """What the parts share during one call of a Transformer."""

    # The current layer's name in progress reports, and what that layer keeps of the sequences.
    label: str
    cache: Tensor

    def __init__(
        self, backend: Backend, rows: int, metadata: AttentionMetadata, rotary: Tensor | None
    ) -> None:
        self.rows, self.metadata, self.rotary = rows, metadata, rotary
        self._backend = backend
        self._buffers: dict[tuple[str, int], Tensor] = {}

    def buffer(self, name: str, width: int) -> Tensor:
        """Scratch memory of [rows, width], which the next layer gets again."""
        if (buffer := self._buffers.get((name, width))) is None:
            buffer = self._buffers[name, width] = self._backend.empty(self.rows, width)
        return buffer

    def keep(self, rows: Tensor) -> None:
        self.rows, self.metadata = len(rows), self.metadata.select(rows)
        self._buffers = {key: buffer[: self.rows] for key, buffer in self._buffers.items()}


class Part(ABC):
    """A mixer or an MLP: it reads the residual stream through `norm`, and adds its result to it.

    Unless it is `in_place`, a back end may fuse that add with the next part's norm. The stream that
    a Transformer is given then does not get the result.
    """

    def __init__(self, backend: Backend, norm: LazyNorm | Norm | None, in_place: bool) -> None:
        # With this, the part's projections neither normalize nor add.
        self.add_norm = None if in_place or norm is None else backend.prepare_add_norm(norm)

    def unfused(self, linear: Linear) -> Linear:
        """`linear` without the steps that `add_norm` takes over."""
        return linear if self.add_norm is None else replace(linear, norm=None, residual=False)

    @abstractmethod
    def begin(self, x: Tensor, call: Call) -> Held:
        """Does all that needs the stream or updates the cache. With `add_norm`, `x` is normed."""

    @abstractmethod
    def finish(self, held: Held, call: Call, out: Tensor) -> Tensor:
        """Returns `out` plus this rank's share of the result, or with `add_norm` the share alone.

        It may write that into `out`. In the last layer, `held` has only the rows that are wanted.
        """

    def is_cut(self, metadata: AttentionMetadata) -> bool:
        """Whether it slices this call by more than its number of rows, which forbids a replay."""
        return False


@dataclass(frozen=True, slots=True)
class Block:
    label: str
    mixer: Part
    mlp: Part


class _Residual:
    """One call's residual stream. Each rank adds its share of a part's result to it."""

    def __init__(self, x: Tensor, ranks: Ranks, defers_adds: bool) -> None:
        self._x, self._ranks = x, ranks
        self._scratch = x.new_empty(x.shape) if defers_adds else None
        # A part's result, which the next norm will add.
        self._delta: Tensor | None = None

    def read(self, add_norm: AddNorm | None) -> Tensor:
        """The input of a part. Without `add_norm`, that part normalizes it."""
        if add_norm is None:
            return self._x
        normed, self._x = add_norm(self._x, self._delta)
        self._delta = None
        return normed

    def add(self, part: Part, held: Held, call: Call, addition: Tensor | None = None) -> None:
        if self._scratch is not None:
            share = self._delta = part.finish(held, call, self._scratch)
        else:
            if self._ranks.rank:
                self._x.zero_()  # only rank 0 contributes the stream to the sum
            share = part.finish(held, call, self._x)
            share = share if share is self._x else self._x.copy_(share)
        if addition is not None:
            share.add_(addition)
        if call.rows:
            self._ranks.all_reduce(share)

    def keep(self, rows: Tensor) -> None:
        self._x = self._x[rows]

    def total(self) -> Tensor:
        return self._x if self._delta is None else self._x + self._delta


class Transformer:
    def __init__(self, backend: Backend, blocks: Iterable[Block]) -> None:
        self._backend = backend
        self._blocks = list(blocks)
        # Mixers of one kind have one shape, so one of them answers for all.
        self._mixers = {type(block.mixer): block.mixer for block in self._blocks}.values()

    def __call__(
        self,
        x: Tensor,
        cache: Iterable[Tensor],
        metadata: AttentionMetadata,
        rotary: Tensor | None = None,
        wanted: Tensor | None = None,
        ranks: Ranks = ALONE,
        additions: Sequence[Tensor] = (),
    ) -> Tensor:
        """Runs `x` through as many blocks as `cache` has layers. It may overwrite `x`.

        Given `wanted`, returns those rows alone; the others stop once the last cache has them.
        `additions` are shaped like `x`, and are added after the first layers, one for each. They
        join a rank's share of that layer's result, so only one rank may have them.
        """
        first, last, pace = self._blocks[0], self._blocks[-1], self._backend.pace
        call = Call(self._backend, len(x), metadata, rotary)
        residual = _Residual(x, ranks, first.mixer.add_norm is not None)
        metadata.shared_by_layers.clear()
        marks = pace.layers_per_mark(len(x))
        for layer, (block, kept) in enumerate(zip(self._blocks, cache, strict=False)):
            call.label, call.cache = block.label, kept
            if layer % marks == 0:
                pace.mark(block.label)
            mixer, mlp = block.mixer, block.mlp
            addition = additions[layer] if layer < len(additions) else None
            held = mixer.begin(residual.read(mixer.add_norm), call)
            if block is last and wanted is not None:
                residual.keep(wanted)
                call.keep(wanted)
                held = tuple(tensor[wanted] for tensor in held)
                addition = None if addition is None else addition[wanted]
            residual.add(mixer, held, call)
            residual.add(mlp, mlp.begin(residual.read(mlp.add_norm), call), call, addition)
        return residual.total()

    def fill_cache(
        self, x: Tensor, cache: Tensor, metadata: AttentionMetadata, rotary: Tensor
    ) -> None:
        """Runs the first layer only until its cache has the rows. That takes no collective."""
        block, call = self._blocks[0], Call(self._backend, len(x), metadata, rotary)
        call.label, call.cache = block.label, cache
        metadata.shared_by_layers.clear()
        block.mixer.begin(_Residual(x, ALONE, False).read(block.mixer.add_norm), call)

    def collectives(self, rows: int, wanted: int, hidden: int) -> Iterator[Collective]:
        """The collectives of a call with `rows` rows, of which `wanted` are wanted."""
        for block in self._blocks:
            if count := wanted if block is self._blocks[-1] else rows:
                yield from [Collective("all_reduce", count, hidden)] * 2

    @property
    def collective_count(self) -> int:
        """The number of collectives in a call in which every row is wanted."""
        return 2 * len(self._blocks)

    def cuts_attention(self, metadata: AttentionMetadata) -> bool:
        """Whether a mixer is cut. If not, a call's operations depend only on its number of rows."""
        return any(mixer.is_cut(metadata) for mixer in self._mixers)
