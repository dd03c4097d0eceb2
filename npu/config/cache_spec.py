"""What a layer keeps of a sequence. The memory plan and the hand-over size it all from this."""

from typing import NamedTuple

# A step reads a sequence's recurrent state from one page, and writes it to another.
PAGES_PER_SEQUENCE = 2
# After the pages that sequences may use: one of zeros, and one for states that nobody reads.
RESERVED_PAGES = 2


class PagedKv(NamedTuple):
    """A key and a value for each token and each KV head, which lie in blocks."""

    head_dim: int

    def head_bytes(self, element_bytes: int) -> int:
        """The bytes of one head and one token."""
        return 2 * self.head_dim * element_bytes


class RecurrentState(NamedTuple):
    """A gated delta net's state, which has the same size however long the sequence is.

    It lies in pages of float32. For each key head, a page has a [key_dim, group * value_dim]
    matrix, and then the convolution's last inputs as [conv_width - 1, head_channels].
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def group(self) -> int:
        """The value heads that share one key head."""
        return self.value_heads // self.key_heads

    @property
    def head_channels(self) -> int:
        """One key head's inputs to the convolution: its query, its key and its values."""
        return 2 * self.key_dim + self.group * self.value_dim

    @property
    def matrix_floats(self) -> int:
        return self.key_dim * self.group * self.value_dim

    @property
    def head_floats(self) -> int:
        return self.matrix_floats + (self.conv_width - 1) * self.head_channels

    @property
    def head_bytes(self) -> int:
        """The bytes of one key head in one page."""
        return 4 * self.head_floats

    @property
    def widths(self) -> tuple[int, ...]:
        """The parts of the layer's input: queries, keys, values, gates, strengths and decays."""
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        return keys, keys, values, values, self.value_heads, self.value_heads

    def with_key_heads(self, count: int) -> "RecurrentState":
        """The share of a rank that holds so many key heads."""
        return self._replace(key_heads=count, value_heads=count * self.group)
