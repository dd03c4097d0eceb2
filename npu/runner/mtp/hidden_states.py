"""The hidden states of each slot's latest positions, which the MTP head starts from."""

import numpy as np
import torch
from torch import Tensor

from npu.backends.base import Backend
from npu.batch import KEPT_HIDDEN_STATES
from npu.runner.attention_metadata import SlotSpans


class HiddenStates:
    """Each slot has a ring of rows, which a position indexes. The last row of all stays zero."""

    def __init__(self, slots: int, width: int, backend: Backend) -> None:
        self._upload, rows = backend.upload, slots * KEPT_HIDDEN_STATES + 1
        self._rows = torch.zeros(rows, width, dtype=backend.residual_dtype, device=backend.device)
        # The first position that each slot has computed since it was assigned.
        self._first = np.zeros(slots, np.int64)

    def forget(self, slot: int) -> None:
        self._first[slot] = np.iinfo(np.int64).max

    def before(self, spans: SlotSpans) -> Tensor:
        """For each sequence, the state before its first row. Zeros if this slot never had it."""
        places = spans.slots * KEPT_HIDDEN_STATES + (spans.starts - 1) % KEPT_HIDDEN_STATES
        places[spans.starts <= self._first[spans.slots]] = len(self._rows) - 1
        return self._rows.index_select(0, self._upload(torch.from_numpy(places)))

    def keep(self, spans: SlotSpans, hidden: Tensor) -> None:
        """`hidden` has a row for each of the spans' tokens."""
        self._first[spans.slots] = np.minimum(self._first[spans.slots], spans.starts)
        rows = spans.by_row()
        left = spans.ends.repeat(spans.ends - spans.starts) - rows.starts
        if len(kept := np.flatnonzero(left <= KEPT_HIDDEN_STATES)) < len(hidden):
            hidden = hidden.index_select(0, self._upload(torch.from_numpy(kept)))
        places = rows.slots[kept] * KEPT_HIDDEN_STATES + rows.starts[kept] % KEPT_HIDDEN_STATES
        self._rows.index_copy_(0, self._upload(torch.from_numpy(places)), hidden)
