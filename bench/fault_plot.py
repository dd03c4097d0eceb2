"""Plots each request's latency while decode hangs, with on_failure "fail" and with "resume".

    python -m bench.fault_plot docs/fault-latency.svg

It serves the default model with the default settings. Requests come at even times.
"""

import argparse
import asyncio
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from supervisor.drill.client import open_session
from supervisor.drill.machine import describe_cpu
from supervisor.drill.questions import TIE_16_BIT
from supervisor.drill.server import ONE_TILE, Server
from supervisor.drill.traffic import Call, Traffic

_RATE, _WORDS, _TOKENS = 2.5, 16, 8
_BEFORE_S, _AFTER_S = 6, 12
_PATIENCE_S = 60


@dataclass(frozen=True)
class Run:
    calls: list[Call]
    injected_at: float
    # Seconds after the fault was injected, by event.
    events_s: dict[str, float]


async def measure(server: Server) -> Run:
    async with open_session() as session:
        traffic = Traffic(server, session, TIE_16_BIT, _PATIENCE_S)
        await traffic.learn([traffic.question(_WORDS, _TOKENS)])
        calls = []

        async def send_for(seconds: float) -> None:
            for _ in range(round(seconds * _RATE)):
                await asyncio.sleep(1 / _RATE)
                calls.append(traffic.ask(traffic.question(_WORDS, _TOKENS)))

        await send_for(_BEFORE_S)
        injected_at, wall = time.perf_counter(), time.time()
        await traffic.admin("/admin/actors/decode-0/fault", {"kind": "hang"})
        await send_for(_AFTER_S)
        for call in calls:
            await call.end()
        events = (await traffic.admin("/admin/events"))["events"]
    return Run(calls, injected_at, {each["event"]: each["time"] - wall for each in events})


def plot(runs: Mapping[str, Run], file: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    panels = figure.subplots(1, len(runs), sharey=True)
    for axes, (mode, run) in zip(panels, runs.items(), strict=True):
        verdict_s, ready_s = run.events_s["verdict"], run.events_s["ready"]
        axes.axvspan(0, verdict_s, color="tab:red", alpha=0.1, label="decode hangs")
        axes.axvspan(verdict_s, ready_s, color="tab:orange", alpha=0.25, label="it restarts")
        for error in dict.fromkeys(call.outcome.error for call in run.calls):
            calls = [call for call in run.calls if call.outcome.error == error]
            axes.plot(
                [call.sent_at - run.injected_at for call in calls],
                [call.outcome.end_s for call in calls],
                "x" if error else ".",
                color="tab:red" if error else "tab:blue",
                label=error or "answered",
            )
        axes.set_title(f'router.on_failure = "{mode}"', fontsize="medium")
        axes.set_xlabel("sent, in seconds from the fault")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("seconds to the answer or the error")
    panels[0].set_ylim(bottom=0)
    panels[0].legend(fontsize="small")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "vigil"}):
        figure.savefig(file, metadata={"Date": None})


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench.fault_plot",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("file", type=Path, help="an SVG")
    file, runs = parser.parse_args(argv).file, {}
    for mode in ("fail", "resume"):
        with Server("admin.faults=true", f"router.on_failure={mode}", conf=ONE_TILE) as server:
            runs[mode] = run = asyncio.run(measure(server))
        failed = sum(call.outcome.error is not None for call in run.calls)
        longest_s = max(call.outcome.end_s for call in run.calls)
        print(f"{mode}: {failed} of {len(run.calls)} failed; the longest took {longest_s:.1f} s")
    plot(runs, file)
    print(f"On {describe_cpu()}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
