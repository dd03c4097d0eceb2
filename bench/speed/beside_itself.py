"""The second table of the speed benchmark: what the tree costs, and what its caches save."""

import asyncio
import statistics
import time
import timeit
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from os import fdopen, memfd_create

import xxhash

from bench.speed.beside_peers import figure
from bench.speed.processes import cpu_s, family, summed_pss_bytes
from bench.speed.side import Side
from bench.speed.stage import TEXT_MODEL, VISION_MODEL, Stage
from bench.speed.turns import Turn, progress, take_turns
from npu.runner.progress import TICK_INTERVAL_S
from supervisor.drill.prompts import Chat
from supervisor.drill.server import Server
from supervisor.runtime.fault_injection import Faults
from supervisor.runtime.progress import ProgressPage
from supervisor.runtime.work_thread import WorkThread

_IDLE_S = 5.0


@dataclass(frozen=True)
class Row:
    what: str
    figures: Sequence[float]
    # The least acceptable value if `more_is_better`, or else the most.
    target: float
    more_is_better: bool
    unit: str = ""

    def __str__(self) -> str:
        median = statistics.median(self.figures)
        met = median >= self.target if self.more_is_better else median <= self.target
        spread = " to ".join(figure(pick(self.figures)) for pick in (min, max))
        bound = f"{'at least' if self.more_is_better else 'at most'} {self.target:,g}{self.unit}"
        return (
            f"| {self.what} | **{figure(median)}{self.unit}** "
            f"| {spread if len(self.figures) > 1 else ''} | {bound}, {'met' if met else 'missed'} |"
        )


def table(rows: Sequence[Row]) -> str:
    return "\n".join(["| | figure | range | target |", "|---|---|---|---|", *map(str, rows)])


def hand_over(stage: Stage) -> Iterator[Row]:
    _, default = stage.text
    with stage.serve(TEXT_MODEL, "prefill.replicas=0") as (_, single):
        sides = {"the default tree": default, "no prefill": single}
        turns = {name: partial(side.tokens_per_s, tokens=64) for name, side in sides.items()}
        ratios = _ratios(stage, turns, stage.texts(default, 16, 128))
    what = "throughput at 16 at once, of that with `prefill.replicas = 0`"
    yield Row(what, [100 * ratio for ratio in ratios], 95, True, "%")


def beside_a_stream(stage: Stage) -> Iterator[Row]:
    """Both measurements are on one server, so each takes new images."""
    (_, side), chats = stage.vision, stage.images(2)
    turns: dict[str, Turn] = {
        "beside a stream": lambda _: side.first_token_beside_a_stream_s(chats()),
        "alone": lambda _: side.first_token_s(chats()),
    }
    what = "first tokens of two images beside a stream, times their usual wait"
    yield Row(what, _ratios(stage, turns, list), 2, False)


def caches(stage: Stage) -> Iterator[Row]:
    async def gain(side: Side, chats: Sequence[Chat]) -> float:
        cold, warm = [(await side.first_token_s(chats)).figure for _ in range(2)]
        progress(f"  cold {cold:.4g}, cached {warm:.4g}")
        return cold / warm

    for what, side, chats in (
        ("a repeated image", stage.vision[1], stage.images(1)),
        ("a cached 1,024-token prefix", stage.text[1], stage.texts(stage.text[1], 1, 1024)),
    ):
        gains = [asyncio.run(gain(side, chats())) for _ in range(stage.rounds)]
        yield Row(f"first token of {what}, times as fast", gains, 10, True)


def supervision(stage: Stage) -> Iterator[Row]:
    """The cost of supervision, summed from its parts: noise would hide a difference of two runs.

    The sum is compared with the run's duration, as if all of it ran on the critical path.
    """
    (server, side), spec = stage.text, stage.spec(TEXT_MODEL)
    count, tokens_in, tokens_out = 16, 128, 64
    supervisor, *actors = family(server.process.pid)
    heartbeats = _idle_share(actors)
    steps, judging_s = _total(server, "steps"), cpu_s([supervisor])
    wall_s = asyncio.run(side.run(stage.texts(side, count, tokens_in)(), tokens_out)).wall_s
    judging = (cpu_s([supervisor]) - judging_s) / wall_s
    time.sleep(1)  # for the last counters
    # Ticks come for each layer, for each sampled token, and within both engines' long operations.
    ticks = (_total(server, "steps") - steps) * (spec.text.layers + 4) + count * tokens_out
    ticking = (ticks / wall_s + 4 / TICK_INTERVAL_S) * _tick_s()
    checksum = partial(xxhash.xxh3_64_intdigest, b"\1" * tokens_in * spec.kv_bytes_per_token)
    checking = 2 * count * _cold_s(checksum) / wall_s
    progress(f"  {heartbeats=:.3%}, {judging=:.3%}, {ticking=:.3%}, {checking=:.3%}")
    share = heartbeats + judging + ticking + checking
    yield Row("heartbeats, ticks and checksums, at 16 at once", [100 * share], 3, False, "%")


def stand_in(stage: Stage) -> Iterator[Row]:
    with stage.serve(TEXT_MODEL, module="bench.speed.stand_in") as (_, side):
        chats = stage.texts(side, 256, 32)
        speeds = [asyncio.run(side.tokens_per_s(chats(), 256)).figure for _ in range(stage.rounds)]
    yield Row("tokens/s of a model that does no work, at 256 streams", speeds, 10_000, True)


def footprint(stage: Stage) -> Iterator[Row]:
    """A new tree, whose caches hold one image and two short prompts."""
    with stage.serve(VISION_MODEL) as (server, side):
        asyncio.run(side.run(stage.images(1)(), 8))
        pids = family(server.process.pid)
        yield Row("an idle tree, of one core", [100 * _idle_share(pids)], 3, False, "%")
        gigabytes = summed_pss_bytes(pids) / 1e9
        yield Row("memory of the default tree, summed PSS", [gigabytes], 1.5, False, " GB")


def _ratios(
    stage: Stage, turns: Mapping[str, Turn], new_chats: Callable[[], Sequence[Chat]]
) -> list[float]:
    """By round, the first side's figure divided by the second's."""
    return asyncio.run(take_turns(turns, new_chats, stage.rounds, more_is_better=True)).ratios


def _idle_share(pids: Sequence[int]) -> float:
    time.sleep(1)
    before_s = cpu_s(pids)
    time.sleep(_IDLE_S)
    return (cpu_s(pids) - before_s) / _IDLE_S


def _total(server: Server, counter: str) -> int:
    return sum(actor["counters"].get(counter, 0) for actor in server.actors().values())


def _tick_s() -> float:
    with fdopen(memfd_create("page")) as file:
        worker = WorkThread(
            "model", ProgressPage(file.fileno()).slot(1), Faults(), stall_timeout_s=3
        )
    return _cold_s(partial(worker.tick, "layer 0"))


def _cold_s(work: Callable[[], object]) -> float:
    """The time of `work` with cold CPU caches, as after a layer has read its weights."""
    read_a_layer = partial((b"\1" * (7 << 20)).find, 0)
    return statistics.median(timeit.repeat(work, read_a_layer, repeat=25, number=1))


ROWS: dict[str, Callable[[Stage], Iterator[Row]]] = {
    "beside-a-stream": beside_a_stream,
    "hand-over": hand_over,
    "supervision": supervision,
    "caches": caches,
    "stand-in": stand_in,
    "footprint": footprint,
}
