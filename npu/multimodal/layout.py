"""Where an image sits in a prompt. Free of torch."""

import msgspec


class UnusableSize(ValueError):
    """The model has no layout for an image of this size. The message is for the client."""


class ImageLayout(msgspec.Struct, frozen=True):
    # What replaces the chat template's one placeholder, wrappers and newlines included.
    tokens: tuple[int, ...]
    # (offset in `tokens`, length) of each run of embedding rows, in row order.
    spans: tuple[tuple[int, int], ...]
    # (frames, rows, columns). For Idefics3 these count tiles, not counting a split's overview.
    # For the Qwen models they count embedding rows.
    grid: tuple[int, int, int]
    # Set if it directly continues the video before it: its time position within that video.
    time: int | None = None

    @property
    def rows(self) -> int:
        return sum(length for _, length in self.spans)
