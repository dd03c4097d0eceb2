"""What the head asks of a device's sampler."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from npu.batch import LogitsConstraints, SampledToken, Sampling

# A sampler's results for some rows, which may still be on the device.
Pending = TypeVar("Pending")


class SampleRequest(NamedTuple):
    """How one row's token is to be drawn."""

    sampling: Sampling
    rules: LogitsConstraints | None
    mask: bytes | None
    position: int


class Sampler(Protocol[Pending]):
    """The logits are left as they are, and may be overwritten once a call has returned."""

    def draw(self, logits: Tensor, requests: Sequence[SampleRequest]) -> Pending:
        """Draws a token for each row."""

    def score(self, logits: Tensor, targets: Sequence[int], top: int) -> Pending:
        """Rates each row's target, and lists its `top` likeliest tokens."""

    def collect(self, results: Sequence[Pending]) -> list[SampledToken]:
        """All of their rows in order, once the device has finished the step."""
