"""What a tree holds while it is at rest, read between the legs of a soak. It must not grow."""

import os
import re
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bench.speed.processes import family
from supervisor.drill.server import Server

LEGS = 12
_SETTLE_S = 30
_COUNTERS = (
    "leases",
    "expired_leases",
    "leased_bytes",
    "kv_blocks_used",
    "stored_bytes",
    "memory_bytes",
)
# The growth allowed for an allocator's high-water mark, and for links made on first use.
_MEMORY_SHARE, _MEMORY_MB, _DESCRIPTORS = 0.05, 4, 4


@dataclass(frozen=True)
class Usage:
    title: str
    # Anonymous and shared memory. The pages of files come and go with the kernel's cache.
    megabytes: float
    descriptors: int


@dataclass(frozen=True)
class Reading:
    # Requests, leases, KV blocks and bytes in the store or the API that are still held, and the
    # leases that only their expiry took back.
    held: dict[str, int]
    processes: dict[int, Usage]


def held_at_rest(server: Server) -> dict[str, int]:
    """What the idle tree still holds, after waiting a while for that to reach zero."""
    deadline = time.monotonic() + _SETTLE_S
    while (held := _held(server)) and time.monotonic() < deadline:
        time.sleep(0.2)
    return held


def read_at_rest(server: Server) -> Reading:
    held = held_at_rest(server)
    # Processes on another host descend from Ray, which this process has started too.
    usages = {pid: _usage(pid) for pid in family(os.getpid())}
    own = family(server.process.pid)
    return Reading(
        held, {p: u for p, u in usages.items() if u and (p in own or u.title.startswith("vigil "))}
    )


def growth(readings: Sequence[Reading]) -> list[str]:
    """Finds growth between the second and last thirds, in total and for each process.

    The first third of the readings is warm-up.
    """
    problems = [
        f"after leg {leg}, at rest, it still held {reading.held}"
        for leg, reading in enumerate(readings, 1)
        if reading.held
    ]
    settled = readings[len(readings) // 3 :]
    series = {"the tree": [_total(reading) for reading in settled]}
    # Skip processes that started after the warm-up, since their first reading is cold.
    since_warm_up = readings[max(0, len(readings) // 3 - 1) :]
    for pid in set.intersection(*(set(reading.processes) for reading in since_warm_up)):
        usages = [reading.processes[pid] for reading in settled]
        series[f"{usages[0].title} ({pid})"] = usages
    for name, usages in series.items():
        before, after = _halves(usages, lambda each: each.megabytes)
        if after > before + max(_MEMORY_SHARE * before, _MEMORY_MB):
            problems.append(f"the memory of {name} grew from {before:.0f} to {after:.0f} MB")
        before, after = _halves(usages, lambda each: each.descriptors)
        if after > before + _DESCRIPTORS:
            problems.append(f"the file descriptors of {name} grew from {before:g} to {after:g}")
    return problems


def describe(readings: Sequence[Reading]) -> str:
    totals = [_total(reading) for reading in readings]
    settled = totals[len(totals) // 3 :]
    memory = " to ".join(f"{mb:.0f}" for mb in _halves(settled, lambda each: each.megabytes))
    files = " to ".join(f"{count:g}" for count in _halves(settled, lambda each: each.descriptors))
    return (
        f"From the second third to the last, at rest: {memory} MB, and {files} file descriptors.\n"
        f"After each leg, MB: {', '.join(f'{each.megabytes:.0f}' for each in totals)}\n"
        f"After each leg, descriptors: {', '.join(str(each.descriptors) for each in totals)}"
    )


def _held(server: Server) -> dict[str, int]:
    actors = server.actors().values()
    held = {
        "requests": len(server.admin("/admin/requests")["requests"]),
        "in_flight": sum(actor["in_flight"] for actor in actors),
        **{
            counter: sum(actor["counters"].get(counter, 0) for actor in actors)
            for counter in _COUNTERS
        },
    }
    return {name: count for name, count in held.items() if count}


def _usage(pid: int) -> Usage | None:
    folder = Path(f"/proc/{pid}")
    with suppress(FileNotFoundError, ProcessLookupError):  # it has ended
        sizes = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", (folder / "status").read_text())
        title = (folder / "cmdline").read_text().replace("\0", " ").strip()[:60]
        return Usage(title, sum(map(int, sizes)) / 1024, len(os.listdir(folder / "fd")))
    return None


def _total(reading: Reading) -> Usage:
    usages = reading.processes.values()
    return Usage("", sum(u.megabytes for u in usages), sum(u.descriptors for u in usages))


def _halves(usages: Sequence[Usage], figure: Callable[[Usage], float]) -> tuple[float, float]:
    figures, middle = list(map(figure, usages)), len(usages) // 2
    return statistics.median(figures[:middle]), statistics.median(figures[middle:])
