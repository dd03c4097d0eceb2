"""Prints Vigil's own costs at the shapes of the 7B and the 72B. Exits 1 if a bound is missed.

    python -m bench.real_size

All figures are simulated. docs/performance.md has the method and the assumptions.
"""

import argparse
import asyncio
import statistics
import sys
from collections.abc import Iterator

from bench.real_size import card, measures, recovery
from bench.real_size.models import MODELS
from supervisor.drill.recovery.measure import RECOVERY, Streams

_SHORT, _LONG, _CROWD = 4096, 32000, 256
# The sequences that decode during a hand-over. The 72B's step then takes about 60 ms.
_BESIDE = 64
_HAND_OVER = "hand-over"

# What was measured against which bound, and whether that is met.
Verdict = tuple[str, bool]


def _decoding(name: str, steps: int, settings: list[str]) -> Iterator[Verdict]:
    results = {}
    with measures.serving(MODELS[name], *settings) as tree:
        print(f"\n| {name}, simulated | host, ms | launches | step, ms | card busy |")
        print("|---|---|---|---|---|")
        for load in ((1, _SHORT), (_CROWD, _SHORT), (_CROWD, _LONG)):
            got = results[load] = asyncio.run(measures.decoding(tree, *load, steps))
            print(
                f"| {load[0]} of {load[1]:,} tokens | {got.host_s * 1e3:.2f} | {got.launches:.0f} "
                f"| {got.step_s * 1e3:.1f} | {got.busy:.1%} |",
                flush=True,
            )
    least, most = sorted(results[_CROWD, tokens].host_s * 1e3 for tokens in (_SHORT, _LONG))
    busy = min(each.busy for each in results.values())
    launches = results[1, _SHORT].launches_per_layer
    yield f"{name}: host time for {_CROWD} sequences is {most:.2f} ms; under 3", most < 3
    spread = most / least - 1
    yield f"{name}: the two lengths differ by {spread:.0%} in host time; 10%", spread <= 0.1
    yield f"{name}: the card is busy {busy:.1%} of the time or more; 95%", busy >= 0.95
    yield f"{name}: an eager layer launches {launches} operators; 10", 0 < launches <= 10


def _hand_over(dilation: float, rounds: int, settings: list[str]) -> Iterator[Verdict]:
    limits = (f"engine.max_sequences={_BESIDE + 1}", "engine.kv_cache_mb=120000")
    with measures.serving(MODELS["72B"], *limits, *settings, with_prefill=True) as tree:
        delays = asyncio.run(measures.hand_overs(tree, _BESIDE, _SHORT, dilation, rounds))
    listed, median = ", ".join(f"{each:.1f}" for each in delays), statistics.median(delays)
    print(f"\n72B hand-overs, simulated, with time dilated {dilation:g} times: {listed} steps")
    yield f"72B: a hand-over of {_SHORT:,} tokens takes {median:.1f} decode steps; 3", median <= 3


def _recovery(settings: list[str]) -> Iterator[Verdict]:
    limits = ("engine.max_sequences=8", "engine.kv_cache_mb=120000")
    own = ("decode.standby=true", "router.on_failure=resume")
    with measures.serving(MODELS["72B"], *limits, *own, *settings) as tree:
        got, pause_s, read = asyncio.run(recovery.with_standby(tree, Streams(8, 2000)))
    print(
        f"\n72B with a standby, simulated, 8 streams of 2,000 tokens: ready {got.ready_s:.2f} s "
        f"after the verdict, {got.verified_blocks} blocks verified, "
        f"{got.computed_again} tokens computed again. With the stand-in's own work, the pause took "
        f"{got.pause_s:.2f} s of real time"
    )
    yield f"72B: a kill pauses the streams for {pause_s:.2f} s; 1", pause_s <= 1
    yield f"72B: its successors read and copy {read:,} bytes of weights; none", not read


def main() -> int:
    parts = [*MODELS, RECOVERY, _HAND_OVER]
    parser = argparse.ArgumentParser(prog="python -m bench.real_size", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--steps", type=int, default=40, help="decode steps for each figure")
    parser.add_argument("--rounds", type=int, default=3, help="hand-overs")
    parser.add_argument(
        "--dilation",
        type=float,
        default=8,
        help="how much slower the cards run in a hand-over, while 8 ranks share this host's cores",
    )
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    flags = parser.parse_args()
    print(
        f"Simulated: {card.BYTES_PER_S / 1e12:g} TB/s, {card.FLOPS_PER_S / 1e12:g} TFLOP/s, "
        f"{card.LINK_BYTES_PER_S / 1e9:g} GB/s to the host, {card.LAUNCH_S * 1e6:g} µs in the "
        f"launch queue, {card.COLLECTIVE_S * 1e6:g} µs a collective. Host time is the CPU time of "
        "the leader's two threads on this machine, without the stand-in's own."
    )
    verdicts: list[Verdict] = []
    for part in flags.parts:
        if part == _HAND_OVER:
            verdicts += _hand_over(flags.dilation, flags.rounds, flags.set)
        elif part == RECOVERY:
            verdicts += _recovery(flags.set)
        else:
            verdicts += _decoding(part, flags.steps, flags.set)
    print()
    for text, is_met in verdicts:
        print(f"{'met   ' if is_met else 'MISSED'} {text}")
    return 0 if all(is_met for _, is_met in verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
