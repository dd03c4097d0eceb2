"""Opens a group's library of collectives: Gloo on the CPU, and a card's own on cards."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from npu.platform.kinds import KINDS

# Collectives never time out. The supervisor, which sees every rank, judges a long wait.
_NEVER = timedelta(days=20)


def open_process_group(device: str, rendezvous: int, rank: int, size: int) -> Any:
    """Waits for all ranks. They meet in one memfd, which needs no port and leaves no file."""
    # Never closed: the store's destructor opens this path again, and aborts if it cannot.
    path = f"/proc/self/fd/{os.dup(rendezvous)}"
    store = dist.FileStore(path, size)  # type: ignore[attr-defined]
    store.set_timeout(_NEVER)
    return _process_group(device, store, rank, size)


def _process_group(device: str, store: Any, rank: int, size: int) -> Any:
    if kind := KINDS.get(device):
        for name, value in kind.collectives_env.items():
            os.environ.setdefault(name, value)
        # These connect only in the first collective, where HCCL gives a slower loader just 120 s.
        store.set(f"loaded-{rank}", "yes")
        store.wait([f"loaded-{each}" for each in range(size)])
        library = kind.collectives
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
        yield  # the operator's setting wins
        return
    with suppress(OSError):  # a sandbox may forbid it, which costs only speed
        os.sched_setscheduler(0, os.SCHED_BATCH, no_priority)
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, policy, no_priority)
