"""Latency against request rate: requests come at random times, whatever the server's state."""

import asyncio
import random
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from bench.speed.stage import Stage
from bench.speed.turns import SETTLE_S, progress

TOKENS_IN, TOKENS_OUT = 128, 64
_RATES = (0.02, 0.05, 0.1, 0.25, 0.5, 1, 1.5, 2, 2.5, 3, 4, 6, 8, 12, 16)
_WINDOW_S = 10
_FEWEST = 3
# A server whose requests take this many times as long as at the lowest rate has fallen behind, and
# is given no higher rate.
_BEHIND = 5.0

# By request rate, each request's seconds to its last token.
Curve = dict[float, list[float]]


def arrival_times_s(rate: float) -> list[float]:
    """Poisson arrivals, with exactly the expected number in the window. The same in every run."""
    count, generator = max(_FEWEST, round(rate * _WINDOW_S)), random.Random(0)
    times = sorted(generator.uniform(0, count / rate) for _ in range(count))
    return [at - times[0] for at in times]


async def _measure(stage: Stage) -> dict[str, Curve]:
    sides = [stage.headline(16), *stage.peers["text"]]
    curves: dict[str, Curve] = {side.name: {} for side in sides}
    ours = sides[0]
    for rate in _RATES:
        times = arrival_times_s(rate)
        arrivals = list(zip(times, stage.texts(ours, len(times), TOKENS_IN)(), strict=True))
        for side in list(sides):
            await asyncio.sleep(SETTLE_S)
            curves[side.name][rate] = seconds = await side.latencies_s(arrivals, TOKENS_OUT)
            progress(f"  {rate:g} a second: {side.name} {statistics.median(seconds):.3g} s")
            if statistics.median(seconds) > _BEHIND * statistics.median(
                curves[side.name][_RATES[0]]
            ):
                sides.remove(side)
    return curves


def measure(stage: Stage) -> dict[str, Curve]:
    _ = stage.text  # start the server outside the event loop
    return asyncio.run(_measure(stage))


def plot(curves: Mapping[str, Curve], file: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        rates: Sequence[float] = list(curve)
        (line,) = axes.plot(rates, [statistics.median(curve[at]) for at in rates], "o-", label=name)
        fastest, slowest = ([pick(curve[at]) for at in rates] for pick in (min, max))
        axes.fill_between(rates, fastest, slowest, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set_xlabel(f"requests a second, of {TOKENS_IN} tokens in and {TOKENS_OUT} out")
    axes.set_ylabel("seconds to the last token: median and range")
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "vigil"}):
        figure.savefig(file, metadata={"Date": None})
