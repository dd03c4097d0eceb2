"""The tables that tell attention which keys each row of a step sees, and where they are."""

from collections.abc import Sequence
from copy import copy
from itertools import accumulate
from math import prod
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

if TYPE_CHECKING:
    from npu.runner.state_cache import StateMetadata

# A sequence's tokens [start, end), and its blocks as far as they hold tokens [0, end).
Span = tuple[int, int, Sequence[int]]

# A query that has its keys to itself waits on memory, so its operations take this much longer.
_LONE_QUERY_COST = 8
# Each table begins at a multiple of 512 bytes, as an allocation of its own would.
_ALIGNMENT = 128


class Upload(Protocol):
    def __call__(self, tensor: Tensor, out: Tensor | None = None) -> Tensor: ...


class SlotSpans(NamedTuple):
    """Each sequence's tokens [start, end), and the slot whose block table holds them."""

    slots: NDArray[np.int64]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]
    # [slots, width], on the host and on the device.
    host_tables: NDArray[np.int32]
    tables: Tensor
    # It changes whenever the tables do.
    version: int

    def by_row(self) -> "SlotSpans":
        """Each row as a sequence of its own. A row still sees the KV that earlier rows write."""
        lengths = self.ends - self.starts
        starts = np.arange(lengths.sum()) + (self.ends - lengths.cumsum()).repeat(lengths)
        return self._replace(slots=self.slots.repeat(lengths), starts=starts, ends=starts + 1)


class AttentionMetadata:
    """The tensors are int32 and on the device. Those that the host fills share one copy.

    Sequences are either causal and in the KV cache, or bidirectional, as an image's patches are.
    """

    # [rows, 3]: the row's position, how many keys it sees, and where its table starts in `tables`.
    rows: Tensor
    # [rows]: block * block_size + offset of a causal row's KV. No two are the same.
    slots: Tensor
    # [sequences + 1]: the first row of each sequence, and then the number of rows.
    query_starts: Tensor
    # [sequences, width]. Beyond a sequence's own blocks it names arbitrary valid ones.
    block_table: Tensor
    # `block_table`, flat.
    tables: Tensor
    # On the host, for each sequence: its rows in this step, and its keys including theirs.
    query_lengths: list[int]
    kv_lengths: list[int]
    # An upper bound on the work of one row's attention, in keys.
    cost = 1
    is_causal = True
    # For the layers that have a recurrent state in place of attention.
    states: "StateMetadata | None" = None

    def __init__(
        self, rows: int, table: tuple[int, int], block_size: int, head_dim: int, upload: Upload
    ) -> None:
        """Allocates for this many rows and a block table of this shape. `load` fills it."""
        self.block_size, self.head_dim, self._upload = block_size, head_dim, upload
        self._shapes = [(rows, 3), (rows,), (table[0] + 1,), table]
        sizes = (-(-prod(shape) // _ALIGNMENT) * _ALIGNMENT for shape in self._shapes)
        *self._offsets, size = accumulate(sizes, initial=0)
        self._staging = torch.from_numpy(np.zeros(size, np.int32))
        self._host = [part.numpy() for part in self._parts(self._staging)]
        # Each row's place in its sequence, on the host.
        self.positions = torch.from_numpy(self._host[0][:, 0])
        # What a back end has derived from the tables in a step's first layer, for the other layers.
        self.shared_by_layers: list[Tensor] = []
        self.query_lengths = []
        self._buffer: Tensor | None = None
        # The slots whose tables `block_table` has, and the version of those tables.
        self._gathered: tuple[bytes, int] | None = None

    @classmethod
    def causal(cls, spans: Sequence[Span], block_size: int, head_dim: int, upload: Upload) -> Self:
        rows = sum(end - start for start, end, _ in spans)
        table = (len(spans), max(len(blocks) for _, _, blocks in spans))
        return cls(rows, table, block_size, head_dim, upload).load(spans)

    @classmethod
    def of_slots(
        cls, spans: SlotSpans, block_size: int, head_dim: int, upload: Upload, width: int = 0
    ) -> Self:
        """Given a `width`, the block table has space for that many blocks for every row."""
        rows = int((spans.ends - spans.starts).sum())
        sequences = rows if width else len(spans.slots)
        self = cls(rows, (sequences, 0), block_size, head_dim, upload)
        width = width or -(-int(spans.ends.max()) // block_size)
        self.block_table = spans.tables.new_zeros(sequences, width)
        self.tables = self.block_table.view(-1)
        return self.gather(spans)

    @classmethod
    def bidirectional(
        cls, lengths: Sequence[int], block_size: int, head_dim: int, upload: Upload
    ) -> Self:
        """Every token sees all of its sequence. The sequences take the first blocks, in order."""
        tokens = np.array(lengths)
        blocks = -(-tokens // block_size)
        self = cls(sum(lengths), (int(blocks.sum()), 1), block_size, head_dim, upload)
        rows, _, starts, table = self._host
        of_sequence = np.stack([tokens - tokens.cumsum(), tokens, blocks.cumsum() - blocks], 1)
        rows[:] = np.repeat(of_sequence.astype(np.int32), tokens, axis=0)
        rows[:, 0] += np.arange(len(rows), dtype=np.int32)
        starts[1 : len(lengths) + 1] = tokens.cumsum()
        table[:, 0] = np.arange(len(table))
        self.query_lengths = self.kv_lengths = list(lengths)
        self.is_causal, self.cost = False, max(lengths)
        self._send()
        return self

    def load(self, spans: Sequence[Span]) -> Self:
        """Fills the tensors in place, from block tables that are on the host."""
        host_rows, host_slots, starts, table = self._host
        self.shared_by_layers.clear()
        size, width = self.block_size, table.shape[1]
        rows: list[int] = []
        slots: list[int] = []
        for sequence, (start, end, blocks) in enumerate(spans):
            table[sequence, : len(blocks)] = blocks
            for position in range(start, end):
                rows += (position, position + 1, sequence * width)
                slots.append(blocks[position // size] * size + position % size)
        host_rows.reshape(-1)[:], host_slots[:] = rows, slots
        self.query_lengths = [end - start for start, end, _ in spans]
        self.kv_lengths = [end for _, end, _ in spans]
        starts[1 : len(spans) + 1] = list(accumulate(self.query_lengths))
        self.cost = max(end * max(_LONE_QUERY_COST // (end - start), 1) for start, end, _ in spans)
        self._send()
        return self

    def gather(self, spans: SlotSpans) -> Self:
        """Fills the tensors of `of_slots` in place, so that a captured step can replay over them.

        The device copies the block tables, so the host's work does not grow with them.
        """
        host_rows, host_slots, query_starts, _ = self._host
        self.shared_by_layers.clear()
        slots, starts, ends, host_tables, tables, version = spans
        count = len(slots)
        self.kv_lengths = ends.tolist()
        if count == len(host_rows):
            positions, seen, row_slots = starts, ends, slots
            if self.query_lengths != [1] * count:
                self._lay_out(ends - starts)
            self.cost = max(self.kv_lengths) * _LONE_QUERY_COST
        else:
            sequence = self._lay_out(lengths := ends - starts)
            positions = np.arange(len(host_rows)) + (starts - query_starts[:count])[sequence]
            seen, row_slots = positions + 1, slots[sequence]
            self.cost = int((ends * np.maximum(_LONE_QUERY_COST // lengths, 1)).max())
        host_rows[:, 0], host_rows[:, 1] = positions, seen
        block, offset = np.divmod(positions, self.block_size)
        host_slots[:] = host_tables[row_slots, block] * self.block_size + offset
        self._send()
        if self._gathered != (wanted := (slots.tobytes(), version)):
            index, out = self._upload(torch.from_numpy(slots)), self.block_table[:count]
            torch.index_select(tables[:, : out.shape[1]], 0, index, out=out)
            self._gathered = wanted
        return self

    def select(self, rows: slice | Tensor) -> Self:
        """Some of the rows, for attention that reads only `rows` and `tables`."""
        if isinstance(rows, slice) and rows == slice(0, len(self.rows)):
            return self
        some = copy(self)
        some.rows = self.rows[rows]
        return some

    def _lay_out(self, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        """Gives each sequence so many rows. Returns each row's sequence."""
        host_rows, _, query_starts, _ = self._host
        sequence = np.arange(len(lengths)).repeat(lengths)
        query_starts[1 : len(lengths) + 1] = lengths.cumsum()
        host_rows[:, 2] = sequence * self.block_table.shape[1]
        self.query_lengths = lengths.tolist()
        return sequence

    def _send(self) -> None:
        """On the CPU the buffer is the staging area itself, and nothing is copied."""
        if self._buffer is self._staging:
            return
        if self._buffer is not None:
            self._upload(self._staging, self._buffer)
            return
        self._buffer = self._upload(self._staging)
        self.rows, self.slots, starts, table = self._parts(self._buffer)
        self.query_starts = starts if self.is_causal else starts[: len(self.query_lengths) + 1]
        if table.numel():
            self.block_table, self.tables = table, table.view(-1)

    def _parts(self, buffer: Tensor) -> list[Tensor]:
        places = zip(self._offsets, self._shapes, strict=True)
        return [buffer[at : at + prod(shape)].view(shape) for at, shape in places]
