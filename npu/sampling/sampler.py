"""What the head asks of a device's sampler."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from npu.batch import Mask, SampledToken, SlotState

# A sampler's results for some rows, which may still be on the device.
Pending = TypeVar("Pending")


class Draws(NamedTuple):
    """The rows for which a step draws tokens."""

    slots: Sequence[int]
    # The positions of the tokens to be sampled.
    positions: Sequence[int]
    # By row. A row whose mask is None is rated, so that a NaN shows, but its slot stays as it was.
    masks: Mapping[int, Mask]
    # By row: the token that the row before must have drawn, for the same slot, if this is to count.
    guesses: Mapping[int, int] = {}


class Sampler(Protocol[Pending]):
    """Keeps each slot's options, last token and penalty counts.

    The logits are left as they are, and may be overwritten once a call has returned.
    """

    def capture(self, rows: int) -> bool:
        """Captures a graph for up to so many rows. False if it differed, and so was not kept."""

    def assign(self, states: Sequence[SlotState]) -> None:
        """Fills the slots. All of the states' tokens must be in the vocabulary."""

    def last_tokens(self, slots: Sequence[int]) -> Tensor:
        """The slots' last tokens as int32 on the device, including those of unfinished steps."""

    def draw(self, logits: Tensor, draws: Draws) -> Pending:
        """Draws a token for each row, and adds it to the row's slot.

        With guesses, a row that does not count gives any token, and `accept` must follow.
        """

    def accept(self, tokens: Mapping[int, Sequence[int]]) -> None:
        """Ends a draw that had guesses, given each slot's tokens that count."""

    def score(self, logits: Tensor, targets: Sequence[int], top: int) -> Pending:
        """Rates each row's target, and lists its `top` likeliest tokens."""

    def fetch(self, results: Sequence[Pending]) -> Callable[[], list[SampledToken]]:
        """Ends a step. The result waits for the device, and gives all rows in order."""
