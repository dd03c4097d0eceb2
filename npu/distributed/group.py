"""One rank of several: it keeps in step with the others, also when its share of a step fails."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from npu.backends.base import Backend
from npu.distributed.arrivals import Arrivals
from npu.distributed.process_group import open_process_group
from npu.distributed.ranks import Collective, OutOfStep, RankError, RankOutOfMemory, Ranks, Report
from npu.platform.errors import classify, names_memory_fault

_REPORT_BYTES = 256
# Gloo sums in a ring, whose 2 (size - 1) hops in a row are all the cost of a small tensor. Up to
# this size, each rank sends its own to all the others instead, in one hop.
_ONE_HOP_BYTES = 256 << 10
# A wait for a card polls, to show how far the card has come. Once the card has stood still for a
# while the wait blocks, since only that is sure to raise the card's own error.
_STILL_S = 1.0
# Between polls, the wait sleeps for this share of its time so far, within these bounds.
_POLL_SHARE, _SHORTEST_POLL_S, _LONGEST_POLL_S = 0.02, 50e-6, 2e-3


class CollectiveReporter(Protocol):
    """Shows the supervisor, outside this process, which collective a rank waits in."""

    def reach(self, collective: int) -> None:
        """This rank is about to wait in the group's collective of that number."""

    def leave(self) -> None: ...

    def strand(self, cause: str) -> NoReturn:
        """The collective broke, most likely since a peer has died. The group cannot recover."""


class Group(Ranks):
    """One rank of several. To be called from one thread, and `connect` first."""

    def __init__(self, rank: int, size: int, reporter: CollectiveReporter) -> None:
        self.rank, self.size = rank, size
        # For fault injection: the next share that is gathered from this rank is NaN.
        self.spoil = False
        self._reporter = reporter
        # The back end, if its collectives are only launched.
        self._card: Backend | None = None
        self._device = torch.device("cpu")
        self._dtypes = {"all_reduce": torch.float32, "gather": torch.float32}
        self._arrivals: Arrivals | None = None
        self._reached = 0
        self._in_step = self._is_unplanned = self._is_capturing = False
        self._plan: deque[Collective] = deque()
        # The report of a step that succeeded here.
        self._all_well = _encode(None)

    def run_on(self, backend: Backend) -> None:
        self._device = backend.device
        self._dtypes = {"all_reduce": backend.residual_dtype, "gather": backend.dtype}
        if backend.is_asynchronous:
            self._card, self._arrivals = backend, Arrivals(backend)
            backend.pace.wait = self._wait_for_card
            self._all_well = self._report_of(None)

    def connect(self, rendezvous: int) -> None:
        """Waits for all ranks, which have the same memfd."""
        with self._waiting():
            self._peers = open_process_group(self._device.type, rendezvous, self.rank, self.size)

    def all_reduce(self, tensor: Tensor) -> None:
        if self.on_share is not None:
            self.on_share(tensor)
        collective = Collective("all_reduce", *tensor.shape)
        if tensor.nbytes > _ONE_HOP_BYTES or self._card is not None:
            self._mark_arrival()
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

    def broadcast(self, tokens: Tensor) -> None:
        self._mark_arrival()
        self._take(Collective("broadcast", len(tokens), 1))
        with self._waiting():
            self._peers.broadcast([tokens]).wait()

    def gather(self, tensor: Tensor) -> list[Tensor]:
        if self.on_share is not None:
            self.on_share(tensor)
        if self.spoil:
            tensor, self.spoil = torch.full_like(tensor, torch.nan), False
        # allocate first, while a failure still leaves this collective in the plan
        parts = list(self._buffers_for(tensor).unbind())
        self._mark_arrival()
        self._take(Collective("gather", *tensor.shape))
        self._gather(tensor, parts)
        return [] if self.rank else parts

    @contextmanager
    def step(self, plan: Iterable[Collective]) -> Iterator[Report]:
        self._plan, self._in_step = deque(plan), True
        try:
            yield (report := Report())
            if self._plan:
                raise RuntimeError(f"the step left out {self._plan[0]}")
        except Exception as error:
            self._finish(error)
            raise
        report.failure = self._finish(None)
        if self._card is None and (failure := report.failure()) is not None:
            raise failure

    @contextmanager
    def collecting(self) -> Iterator[None]:
        was_in_step, self._in_step = self._in_step, True
        try:
            yield
        finally:
            self._in_step = was_in_step

    @contextmanager
    def unplanned(self, instead_of: int = 0, *, launches: bool = True) -> Iterator[None]:
        for _ in range(instead_of):
            self._plan.popleft()
        was_in_step, self._in_step, self._is_unplanned = self._in_step, True, True
        self._is_capturing = not launches
        try:
            if instead_of and self._arrivals:
                self._arrivals.before_graph(self._reached)
                self._reached += instead_of
            yield
        except Exception as error:
            self._raise_memory_fault(error)
            if launches:
                raise OutOfStep(f"{error!r}, among collectives that had no plan") from error
            raise
        finally:
            self._in_step, self._is_unplanned = was_in_step, False
            self._is_capturing = False

    def all_agree(self, assents: bool) -> bool:
        dissent, card = torch.tensor([[float(not assents)]]), self._card
        with self.unplanned():
            self.all_reduce(dissent := card.upload(dissent) if card else dissent)
            return not (card.download(dissent) if card else dissent).item()

    def _take(self, collective: Collective) -> None:
        if self._is_unplanned:
            return
        if not self._plan or self._plan[0] != collective:
            raise RuntimeError(f"{collective} is not next in the step's plan")
        self._plan.popleft()

    def _finish(self, error: Exception | None) -> Callable[[], RankError | None]:
        """Runs the plan's remaining collectives, and tells rank 0 how the step went here."""
        try:
            while self._plan:
                kind, rows, width = self._plan[0]
                if kind == "broadcast":
                    self.broadcast(torch.zeros(rows, dtype=torch.int32, device=self._device))
                    continue
                dtype = self._dtypes[kind]
                share = torch.full((rows, width), torch.nan, dtype=dtype, device=self._device)
                (self.all_reduce if kind == "all_reduce" else self.gather)(share)
            reports = self._exchange(self._all_well if error is None else self._report_of(error))
            if error is not None:
                reports()  # nobody will collect this step
        except Exception as second:
            self._raise_memory_fault(second)
            raise OutOfStep(f"{second!r}, while ending a step after {error!r}") from second
        self._in_step = False

        def failure() -> RankError | None:
            landed = reports()
            return None if self.rank else _first_failure(landed)

        return failure

    def _report_of(self, error: Exception | None) -> Tensor:
        return self._card.upload(_encode(error)) if self._card else _encode(error)

    def _exchange(self, report: Tensor) -> Callable[[], Tensor]:
        """Starts gathering the ranks' reports. The result waits for them, on rank 0's host."""
        reports = self._buffers_for(report)
        self._mark_arrival()
        self._gather(report, list(reports.unbind()))
        return self._card.start_download(reports) if self._card else lambda: reports

    def _buffers_for(self, tensor: Tensor) -> Tensor:
        is_needed = self._card is not None or not self.rank
        return tensor.new_empty(self.size if is_needed else 0, *tensor.shape)

    def _gather(self, tensor: Tensor, parts: list[Tensor]) -> None:
        with self._waiting():
            if self._card is not None:
                self._peers.allgather([parts], [tensor]).wait()  # older HCCLs have no gather
            else:
                self._peers.gather([parts] if parts else [], [tensor]).wait()

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self._reached += 1
        # A host that is stuck in a launch is behind the cards that have arrived at that collective.
        self._reporter.reach(self._reached - (self._card is not None))
        try:
            yield
        except Exception as error:
            self._raise_memory_fault(error)
            self._reporter.strand(f"collective {self._reached} broke: {error}")
        self._reporter.leave()

    def _mark_arrival(self) -> None:
        """Marks the arrival. It may raise, so it runs while the collective is still in the plan."""
        if self._arrivals and self._is_capturing:
            self._arrivals.before_captured_collective()
        elif self._arrivals:
            self._arrivals.before_collective(self._reached + 1)

    def _wait_for_card(self, event: Any) -> None:
        """Waits for the card. Its collectives are only launched, so a rank waits for peers here."""
        if not self._in_step or self._arrivals is None:
            event.synchronize()
            return
        shown = -1
        began = since = time.monotonic()
        try:
            while not event.query():
                if (latest := self._arrivals.latest()) != shown:
                    self._reporter.reach(shown := latest)
                    since = time.monotonic()
                elif time.monotonic() - since > _STILL_S:
                    event.synchronize()
                    break
                pause = (time.monotonic() - began) * _POLL_SHARE
                time.sleep(min(max(pause, _SHORTEST_POLL_S), _LONGEST_POLL_S))
        finally:
            self._reporter.leave()

    def _raise_memory_fault(self, error: Exception) -> None:
        """Raises a memory fault as this card's own wherever it shows, so it counts against it."""
        if self._card is not None and names_memory_fault(str(error)):
            raise classify(error, str(self._device)) from error


def share_threads(size: int) -> None:
    """Cuts this process's threads to its share: together, the ranks use what one engine would."""
    torch.set_num_threads(max(1, torch.get_num_threads() // size))


def _encode(error: Exception | None) -> Tensor:
    kind = "MemoryError" if isinstance(error, MemoryError) else type(error).__name__
    text = b"" if error is None else f"{kind}: {error}".encode(errors="replace")
    padded = bytearray(text[:_REPORT_BYTES].ljust(_REPORT_BYTES, b"\0"))
    return torch.frombuffer(padded, dtype=torch.int32)  # a type that every library carries


def _first_failure(reports: Tensor) -> RankError | None:
    for rank, report in enumerate(reports.numpy()):
        if cause := report.tobytes().rstrip(b"\0").decode(errors="replace"):
            return (RankOutOfMemory if cause.startswith("MemoryError:") else RankError)(rank, cause)
    return None
