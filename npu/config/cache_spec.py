"""What a layer keeps of a sequence. The memory plan and the hand-over size it all from this."""

from typing import NamedTuple


class PagedKv(NamedTuple):
    """A key and a value for each token and each KV head, which lie in blocks."""

    head_dim: int

    def head_bytes(self, element_bytes: int) -> int:
        """The bytes of one head and one token."""
        return 2 * self.head_dim * element_bytes
