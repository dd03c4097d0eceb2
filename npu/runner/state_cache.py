"""The pages of recurrent state, and the table that tells a step which it reads and writes."""

import numpy as np
import torch
from torch import Tensor

from npu.batch import EMPTY_STATE, StatePages
from npu.config.cache_spec import RESERVED_PAGES
from npu.runner.attention_metadata import Upload
from npu.runner.kv_cache import in_groups
from npu.runner.progress import Pace


class StateMetadata:
    """Its tensors are int64, on the device, and the rows of `table`. `load` fills them in place.

    A row whose state nobody reads has the cache's last page as its target, which a back end need
    not write.
    """

    # [rows]: the page from which the row's sequence starts, and the page for the state after it.
    sources: Tensor
    targets: Tensor
    # [rows]: how many rows of its sequence come before it in this step.
    offsets: Tensor
    # [sequences + 1], and then anything: the first row of each sequence, and the number of rows.
    starts: Tensor
    # On the host: each sequence's number of rows, and the rows of `StatePages.within`.
    lengths: list[int]
    within: list[int]

    def __init__(self, lengths: list[int], pages: int, upload: Upload) -> None:
        """`pages` is the number that sequences may use. At first no sequence has any."""
        self._pages, self._upload, rows = pages, upload, sum(lengths)
        self._staging = torch.zeros(4, rows + 1, dtype=torch.int64)
        self._host = self._staging.numpy()
        self.table = upload(self._staging)
        self.sources, self.targets, self.offsets = self.table[:3, :rows]
        self.starts, self.lengths = self.table[3], []
        self.load(lengths, None)

    def load(self, lengths: list[int], pages: StatePages | None) -> None:
        """Sequences beyond those of `pages` pad the step. Raises ValueError for a wrong page."""
        pages, count = pages or StatePages([], []), self._pages
        written = pages.targets + [page for _, page in pages.within]
        if written and not (
            min(pages.sources) >= EMPTY_STATE
            and min(written) >= 0
            and max(*pages.sources, *written) < count
        ):
            raise ValueError(f"a page of recurrent state is outside the {count} that exist")
        sources, targets, offsets, starts = self._host
        if lengths != self.lengths:
            self.lengths = lengths
            starts[1 : len(lengths) + 1] = np.cumsum(lengths)
            offsets[:-1] = np.arange(len(offsets) - 1) - starts[: len(lengths)].repeat(lengths)
        given, zeros, unread = len(pages.sources), count, count + 1
        sources[: starts[given]] = np.repeat(pages.sources, lengths[:given])
        sources[starts[given] :] = sources[sources == EMPTY_STATE] = zeros
        targets[:] = unread
        targets[starts[1 : given + 1] - 1] = pages.targets
        for row, page in pages.within:
            targets[row] = page
        self.within = sorted(row for row, _ in pages.within)
        if self.table is not self._staging:
            self._upload(self._staging, self.table)


class StateCache:
    """`layers[i]` is float32 [pages, key_heads, head_floats], on every device.

    A page is exported as flat [key_heads, layers, head_floats].
    """

    def __init__(self, states: Tensor, heads: range, pace: Pace) -> None:
        """`states` has every layer, and zeros in its first reserved page.

        `heads` are this rank's key heads, numbered as in the whole model.
        """
        self._states, self._heads, self._pace = states, heads, pace
        self.pages = states.shape[1] - RESERVED_PAGES
        self.layers = states.unbind()
        # The same memory as groups of [layers, pages, values], for checksums.
        self.by_page = [group.flatten(2) for group in in_groups(states)]

    def read(self, page: int, layers: range, heads: range, into: Tensor) -> None:
        """`into` is bytes of staging memory. It waits for the copy."""
        part = self._part(page, layers, heads)
        host = into.view(torch.float32).view(part.shape)
        host.copy_(part if part.is_cpu else part.contiguous(), non_blocking=True)
        self._pace.finish("state copy")

    def write(self, page: int, layers: range, heads: range, data: Tensor) -> None:
        part = self._part(page, layers, heads)
        host = data.view(torch.float32).view(part.shape)
        part.copy_(host.to(part.device, non_blocking=True))

    def _part(self, page: int, layers: range, heads: range) -> Tensor:
        own = self._heads
        if not (0 <= page < self.pages and own.start <= heads.start < heads.stop <= own.stop):
            raise ValueError(f"this rank has no page {page} of the key heads {heads}")
        place = slice(heads.start - own.start, heads.stop - own.start)
        return self._states[layers.start : layers.stop, page, place].transpose(0, 1)
