"""Makes a card ready for this process: selected, near, and with its memory free."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import TypeVar

import torch

from npu.platform.cards import nearby_cpus
from npu.platform.kinds import KINDS, Kind

log = logging.getLogger(__name__)

T = TypeVar("T")

# A driver may take most of a minute to free a dead process's memory.
MEMORY_WAIT_S = 60.0
_POLL_S = 0.1
# The host's share of a step is small, and waking a hundred threads for it would take longer.
_HOST_THREADS = 4
_MB = 1 << 20


def claim(kind: str, card: int, need_bytes: int, tick: Callable[[str], None]) -> torch.device:
    """Claims a card for the calling thread. Raises MemoryError if its memory is not freed."""
    name = f"{kind}:{card}"
    tick(f"opening {name}")
    _stay_near(name)  # first, so that the runtime's threads and pinned memory begin there
    torch.set_num_threads(min(torch.get_num_threads(), _HOST_THREADS))
    _set_environment(KINDS[kind])
    import_module(KINDS[kind].extension)
    runtime = torch.get_device_module(kind)
    runtime.set_device(card)
    wait_for_memory(name, lambda: runtime.mem_get_info(card)[0], need_bytes, tick)
    return torch.device(name)


def wait_for_memory(
    name: str, free_bytes: Callable[[], int], need_bytes: int, tick: Callable[[str], None]
) -> None:
    def require() -> None:
        if (free := free_bytes()) < need_bytes:
            figures = f"{free // _MB:,} MB free, and this worker needs {need_bytes // _MB:,}"
            raise MemoryError(f"{name} has {figures}")

    retry_while_memory_is_freed(name, require, tick)


def retry_while_memory_is_freed(name: str, work: Callable[[], T], tick: Callable[[str], None]) -> T:
    """Does `work` again while it raises MemoryError, for as long as a driver may take."""
    deadline, has_waited = time.monotonic() + MEMORY_WAIT_S, False
    while True:
        try:
            return work()
        except MemoryError as lack:
            if time.monotonic() > deadline:
                raise MemoryError(
                    f"{lack}, after a wait of {MEMORY_WAIT_S:g} s; "
                    "if the card is shared with other programs, lower memory.fraction"
                ) from None
            if not has_waited:
                log.warning("%s; waiting, since a process that has ended may still hold it", lack)
        has_waited = True
        tick(f"waiting for the memory of {name}")
        time.sleep(_POLL_S)


def _set_environment(kind: Kind) -> None:
    """The runtime reads these when it first uses a card."""
    for name, value in kind.env:
        os.environ.setdefault(name, value)
    for name, unsafe, value, why in kind.unsafe_env:
        if os.environ.get(name) == unsafe:
            log.info("%s is set to %s in place of %s, since %s", name, value, unsafe, why)
            os.environ[name] = value


def _stay_near(name: str) -> None:
    """Pins every thread to its CPUs on the card's NUMA node, if it has any there."""
    try:
        cpus = nearby_cpus(name) & os.sched_getaffinity(0)
    except OSError as error:
        log.info("not bound to the NUMA node of %s: %s", name, error)
        return
    for thread in os.listdir("/proc/self/task") if cpus else ():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)
