"""Whether time and memory grow no faster than the work, at ten times the usual size.

    python -m bench.scaling

Work is the model's arithmetic, counted from its shapes, in which attention is quadratic. Each size
has a new server, since an old one would reuse memory that it took for another. Memory is the peak
of the tree's anonymous and arena pages in the first round, over what it held before. The usual
size is timed as the median of --rounds, and the large one once.

It exits 1 if CPU time, wall time or memory grows over 10% more than the work. Below 4 MB, the
usual size's memory counts as 4 MB: so little depends on what the allocator had to spare.
"""

import asyncio
import math
import statistics
import sys
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from bench.speed.flags import make_parser
from bench.speed.limits import Limits
from bench.speed.processes import cpu_s, family
from bench.speed.side import Side
from bench.speed.stage import VISION_MODEL, Stage
from npu.config.spec import ModelSpec
from supervisor.drill.prompts import Chat

MARGIN = 1.1
LEAST_MB = 4.0
_SAMPLE_S = 0.01
# With these limits, a time in seconds is a count of operations.
_ONE_FLOP_A_SECOND = Limits(bytes_per_s=math.inf, flops_per_s=1)

T = TypeVar("T")


@dataclass(frozen=True)
class Size:
    requests: int = 1
    # A request has either `tokens_in` tokens of text, or `images` images and a few words.
    tokens_in: int = 0
    images: int = 0
    tokens_out: int = 1

    def chats(self, side: Side) -> list[Chat]:
        if not self.images:
            return Stage.texts(side, self.requests, self.tokens_in)()
        return [_with_all_images(Stage.images(self.images)()) for _ in range(self.requests)]

    def flops(self, spec: ModelSpec, prompt_tokens: int) -> float:
        """`prompt_tokens` counts one request's prompt, including its images."""
        counter = _ONE_FLOP_A_SECOND
        text = counter.batch_s(spec.text, self.requests, prompt_tokens, self.tokens_out)
        return text + self.requests * self.images * counter.tile_s(spec)


CASES = {
    "prompt of 128 to 1,280 tokens": (Size(tokens_in=128), Size(tokens_in=1280)),
    "prompt of 800 to 8,000 tokens": (Size(tokens_in=800), Size(tokens_in=8000)),
    "1 to 10 images": (Size(images=1), Size(images=10)),
    "16 to 160 requests at once": (Size(16, 32, tokens_out=16), Size(160, 32, tokens_out=16)),
}


@dataclass(frozen=True)
class Cost:
    flops: float
    cpu_s: float
    wall_s: float
    memory_mb: float


@dataclass(frozen=True)
class Growth:
    usual: Cost
    large: Cost

    @property
    def work(self) -> float:
        return self.large.flops / self.usual.flops

    @property
    def ratios(self) -> dict[str, float]:
        usual, large = self.usual, self.large
        return {
            "CPU time": large.cpu_s / usual.cpu_s,
            "wall time": large.wall_s / usual.wall_s,
            "memory": large.memory_mb / max(usual.memory_mb, LEAST_MB),
        }

    @property
    def too_fast(self) -> list[str]:
        return [name for name, ratio in self.ratios.items() if ratio > MARGIN * self.work]

    def cells(self) -> list[str]:
        usual, large = self.usual, self.large
        cpu, wall, memory = self.ratios.values()
        return [
            f"{self.work:.1f}x",
            f"{cpu:.1f}x ({usual.cpu_s:.2f} to {large.cpu_s:.1f} s)",
            f"{wall:.1f}x ({usual.wall_s:.2f} to {large.wall_s:.1f} s)",
            f"{memory:.1f}x ({usual.memory_mb:.0f} to {large.memory_mb:.0f} MB)",
            f"no: {', '.join(self.too_fast)}" if self.too_fast else "yes",
        ]


def main(argv: Sequence[str] | None = None) -> int:
    flags = make_parser("bench.scaling", __doc__, rounds=3).parse_args(argv)
    stage = Stage(flags.rounds, flags.set)
    print("| from 1x to 10x | work | CPU time | wall time | peak memory added | within the work |")
    print("|---|---|---|---|---|---|")
    failed = False
    for name, (usual, large) in CASES.items():
        growth = Growth(measure(stage, usual, stage.rounds), measure(stage, large, 1))
        print(f"| {' | '.join([name, *growth.cells()])} |", flush=True)
        failed |= bool(growth.too_fast)
    return int(failed)


def measure(stage: Stage, size: Size, rounds: int) -> Cost:
    spec = stage.spec(VISION_MODEL)
    with stage.serve(VISION_MODEL) as (server, side):
        pids = family(server.process.pid)
        costs = [asyncio.run(_round(spec, side, pids, size)) for _ in range(rounds)]
    return Cost(
        costs[0].flops,
        statistics.median(each.cpu_s for each in costs),
        statistics.median(each.wall_s for each in costs),
        costs[0].memory_mb,
    )


async def with_peak_mb(pids: Sequence[int], work: Awaitable[T]) -> tuple[T, float]:
    """The result of `work`, and the most memory that the processes added while it ran."""
    before_mb = peak_mb = _held_mb(pids)
    task = asyncio.ensure_future(work)
    while not task.done():
        await asyncio.wait([task], timeout=_SAMPLE_S)
        peak_mb = max(peak_mb, _held_mb(pids))
    return task.result(), peak_mb - before_mb


async def _round(spec: ModelSpec, side: Side, pids: Sequence[int], size: Size) -> Cost:
    chats = size.chats(side)
    before_s = cpu_s(pids)
    report, memory_mb = await with_peak_mb(pids, side.run(chats, size.tokens_out))
    flops = size.flops(spec, report.outcomes[0].prompt_tokens or 0)
    return Cost(flops, cpu_s(pids) - before_s, report.wall_s, memory_mb)


def _held_mb(pids: Sequence[int]) -> float:
    """The memory held. Weights are file pages and do not count, and the arena counts once."""
    files = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
    tables = [dict(line.split(":", 1) for line in file.splitlines()) for file in files]

    def kilobytes(key: str) -> list[int]:
        return [int(table.get(key, "0").split()[0]) for table in tables]

    return (sum(kilobytes("RssAnon")) + max(kilobytes("RssShmem"))) / 1024


def _with_all_images(chats: list[Chat]) -> Chat:
    """The first chat, with the images of all the chats, which have one each."""
    chats[0][-1]["content"][:1] = [chat[-1]["content"][0] for chat in chats]
    return chats[0]


if __name__ == "__main__":
    sys.exit(main())
