"""The ranks that compute one model together, and the collectives that join their shares."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Literal, NamedTuple, NoReturn, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

# Whether a wait has lasted too long is for the supervisor to say, which sees every rank.
_NEVER = timedelta(days=20)
_DEVICE_LIBRARIES = {"cuda": "nccl", "npu": "hccl"}
_REPORT_BYTES = 256
# Gloo sums in a ring, whose 2 (size - 1) hops in a row are all the cost of a small tensor. Up to
# this size, each rank sends its own to all the others instead, in one hop.
_ONE_HOP_BYTES = 256 << 10


class Collective(NamedTuple):
    """One entry of a step's plan: what is done to a float32 [rows, width]."""

    kind: Literal["all_reduce", "gather"]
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
    """No handler of a step's errors may catch it: the next step would meet the wrong collective."""


class Witness(Protocol):
    """Shows a judge outside the process who is waiting for whom."""

    def reach(self, collective: int) -> None:
        """This rank is about to wait in the group's collective of that number."""

    def leave(self) -> None: ...

    def strand(self, cause: str) -> NoReturn:
        """The collective broke, most likely since a peer has died. The group cannot be mended."""


class Ranks:
    """As it stands, the group of one."""

    rank = 0
    size = 1

    def all_reduce(self, tensor: Tensor) -> None:
        """Replaces `tensor`, on every rank, with the sum of all the ranks' tensors."""

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's tensor, all of one shape, on rank 0. An empty list on the others."""
        return [tensor]

    @contextmanager
    def step(self, plan: Iterable[Collective]) -> Iterator[None]:
        """The block in which every rank does the collectives of `plan`, in that order.

        A rank that raises in it still attends the rest of them, with NaN for its share, so the
        group stays in step. It then raises its error, and rank 0 a RankError.
        """
        yield


ALONE = Ranks()


class Group(Ranks):
    """One rank of several. To be called from one thread, and `connect` first."""

    def __init__(self, rank: int, size: int, witness: Witness, device: str = "cpu") -> None:
        self.rank, self.size = rank, size
        # For fault injection: the next share that is gathered from this rank is NaN.
        self.spoil = False
        self._witness = witness
        self._device = torch.device(device)
        self._reached = 0
        self._plan: deque[Collective] = deque()

    def connect(self, rendezvous: int) -> None:
        """Waits for all ranks. They meet in one memfd, which needs no port and leaves no file."""
        with self._waiting():
            # Never closed: the store's destructor opens this path again, and aborts if it cannot.
            path = f"/proc/self/fd/{os.dup(rendezvous)}"
            store = dist.FileStore(path, self.size)  # type: ignore[attr-defined]
            store.set_timeout(_NEVER)
            self._peers = _process_group(self._device.type, store, self.rank, self.size)

    def all_reduce(self, tensor: Tensor) -> None:
        collective = Collective("all_reduce", *tensor.shape)
        if tensor.nbytes > _ONE_HOP_BYTES or self._device.type != "cpu":
            self._take(collective)
            with self._waiting():
                self._peers.allreduce([tensor]).wait()
            return
        parts = tensor.expand(self.size, -1, -1).clone()
        others = [rank for rank in range(self.size) if rank != self.rank]
        self._take(collective)
        with self._waiting():
            receipts = [self._peers.recv([parts[rank]], rank, 0) for rank in others]
            for work in receipts + [self._peers.send([tensor], rank, 0) for rank in others]:
                work.wait()
        torch.sum(parts, 0, out=tensor)

    def gather(self, tensor: Tensor) -> list[Tensor]:
        if self.spoil:
            tensor, self.spoil = torch.full_like(tensor, torch.nan), False
        parts = self._room_for(tensor)  # while a failure still leaves this collective in the plan
        self._take(Collective("gather", *tensor.shape))
        self._gather(tensor, parts)
        return parts

    @contextmanager
    def step(self, plan: Iterable[Collective]) -> Iterator[None]:
        self._plan = deque(plan)
        try:
            yield
            if self._plan:
                raise RuntimeError(f"the step left out {self._plan[0]}")
        except Exception as error:
            self._finish(error)
            raise
        if (failure := self._finish(None)) is not None:
            raise failure

    def _take(self, collective: Collective) -> None:
        if not self._plan or self._plan[0] != collective:
            raise RuntimeError(f"{collective} is not next in the step's plan")
        self._plan.popleft()

    def _finish(self, error: Exception | None) -> RankError | None:
        """Attends what is left of the plan, and tells rank 0 how the step went here."""
        try:
            while self._plan:
                kind, rows, width = self._plan[0]
                share = torch.full((rows, width), torch.nan, device=self._device)
                (self.all_reduce if kind == "all_reduce" else self.gather)(share)
            report = _encode(error).to(self._device)
            self._gather(report, reports := self._room_for(report))
        except Exception as second:
            raise OutOfStep(f"{second!r}, while ending a step after {error!r}") from second
        return next(filter(None, map(_decode, range(self.size), reports)), None)

    def _room_for(self, tensor: Tensor) -> list[Tensor]:
        return [] if self.rank else list(tensor.new_empty(self.size, *tensor.shape))

    def _gather(self, tensor: Tensor, parts: list[Tensor]) -> None:
        with self._waiting():
            self._peers.gather([parts] if parts else [], [tensor]).wait()

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self._reached += 1
        self._witness.reach(self._reached)
        try:
            yield
        except Exception as error:
            self._witness.strand(f"collective {self._reached} broke: {error}")
        self._witness.leave()


def share_threads(size: int) -> None:
    """Cuts this process's threads to its share: together, the ranks use what one engine would."""
    torch.set_num_threads(max(1, torch.get_num_threads() // size))


def _process_group(device: str, store: Any, rank: int, size: int) -> Any:
    if device in _DEVICE_LIBRARIES:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        library = _DEVICE_LIBRARIES[device]
        dist.init_process_group(library, store=store, rank=rank, world_size=size, timeout=_NEVER)
        return dist.group.WORLD
    # Left to itself, Gloo listens on the address of the host's name.
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    with _threads_that_yield():
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
    options._threads, options._timeout = 1, _NEVER
    return gloo(store, rank, size, options)


@contextmanager
def _threads_that_yield() -> Iterator[None]:
    """Threads started in the block do not preempt another when they wake.

    Gloo's socket thread spins on a lock that a sender holds. Where cores are short, taking that
    sender's core would make each collective last a time slice.
    """
    policy, no_priority = os.sched_getscheduler(0), os.sched_param(0)
    if policy != os.SCHED_OTHER:
        yield  # the operator's choice stands
        return
    with suppress(OSError):  # a sandbox may forbid it, which costs only speed
        os.sched_setscheduler(0, os.SCHED_BATCH, no_priority)
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, policy, no_priority)


def _encode(error: Exception | None) -> Tensor:
    kind = "MemoryError" if isinstance(error, MemoryError) else type(error).__name__
    text = b"" if error is None else f"{kind}: {error}".encode(errors="replace")
    padded = bytearray(text[:_REPORT_BYTES].ljust(_REPORT_BYTES, b"\0"))
    return torch.frombuffer(padded, dtype=torch.uint8)


def _decode(rank: int, report: Tensor) -> RankError | None:
    if not (cause := report.cpu().numpy().tobytes().rstrip(b"\0").decode(errors="replace")):
        return None
    return (RankOutOfMemory if cause.startswith("MemoryError:") else RankError)(rank, cause)
