"""The ranks that compute one model together, and the collectives that join their shares."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from npu.backends.base import Backend


class Collective(NamedTuple):
    """One entry of a step's plan: what is done to activations [rows, width]."""

    kind: Literal["all_reduce", "broadcast", "gather"]
    rows: int
    width: int


class RankError(Exception):
    """Another rank could not compute its share of a step. The group is still in step."""

    def __init__(self, rank: int, cause: str) -> None:
        super().__init__(cause)
        self.rank = rank


class RankOutOfMemory(RankError, MemoryError):
    pass


class OutOfStep(BaseException):
    """The ranks lost sync. No handler may catch this: the next collective would mismatch."""


@dataclass(slots=True)
class Report:
    """How a step went on the other ranks. On a card, asking waits until the step is done."""

    failure: Callable[[], RankError | None] = lambda: None


class Ranks:
    """A group of one rank. `npu.distributed.group` has the group of several."""

    rank = 0
    size = 1
    # While set, it sees each tensor that this rank gives to an all-reduce or a gather.
    on_share: Callable[[Tensor], None] | None = None

    def run_on(self, backend: Backend) -> None:
        """Says that the tensors will be this back end's. Call it before anything else."""

    def all_reduce(self, tensor: Tensor) -> None:
        """Replaces `tensor`, on every rank, with the sum of all the ranks' tensors."""

    def broadcast(self, tokens: Tensor) -> None:
        """Replaces int32 [rows], on every rank, with rank 0's."""

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's tensor, all of one shape, on rank 0. An empty list on the others."""
        return [tensor]

    @contextmanager
    def step(self, plan: Iterable[Collective]) -> Iterator[Report]:
        """The block in which every rank does the collectives of `plan`, in that order.

        A rank that raises in it still takes part in the rest of them, with NaN for its share, so
        the group stays in step. It then raises its error, and rank 0 a RankError. On a card rank 0
        does not wait for the others, and finds that error in the report.
        """
        yield Report()

    def collecting(self) -> AbstractContextManager[None]:
        """The block in which a rank waits for a step that it has launched."""
        return nullcontext()

    @contextmanager
    def unplanned(self, instead_of: int = 0, *, launches: bool = True) -> Iterator[None]:
        """A block whose all-reduces are in no plan, or stand for the plan's next few, as a graph's.

        If the block raises, nobody knows how many it had launched, so the error is OutOfStep.
        """
        yield

    def all_agree(self, assents: bool) -> bool:
        """Whether all ranks assent. Call it between steps. All get the same answer."""
        return assents


ALONE = Ranks()
