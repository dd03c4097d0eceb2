"""Strikes every kind of actor in every way that applies, and then makes the tree slow.

    python -m bench.faults

It serves the default model with the default settings, max_restarts aside, under steady traffic. It
prints the worst figures, and exits 1 if a bound is missed or anything else goes wrong. For `ranks`,
prefill and decode run at tensor parallel 3, and each error must name the rank that was struck.
"""

import argparse
import asyncio
import sys
import time
from collections.abc import Sequence

from bench.load import LoadError, positive
from supervisor.drill.client import open_session
from supervisor.drill.hardships import HARDSHIPS, Hardship
from supervisor.drill.machine import describe_cpu
from supervisor.drill.server import Server, ServerError
from supervisor.drill.strikes import (
    ACTORS,
    FAULTS,
    RANK_FAULTS,
    RANKED,
    RANKS,
    RECOVERY_S,
    Fault,
    strike,
)
from supervisor.drill.traffic import Traffic

_SETTINGS = ("admin.faults=true", "supervisor.max_restarts=1000")


async def strike_all(
    server: Server, faults: Sequence[Fault], actors: Sequence[str], rounds: int
) -> list[str]:
    """Prints the table, and returns what went wrong."""
    _row("fault", *actors, "bound")
    _row(*["---"] * (len(actors) + 2))
    problems = []
    async with open_session() as session, (traffic := Traffic(server, session)).running():
        for fault in faults:
            cells = dict.fromkeys(actors, "")
            for actor in fault.actors:
                strikes = [await strike(traffic, actor, fault) for _ in range(rounds)]
                error_s = max(each.error_s for each in strikes)
                ready_s = max(each.ready_s for each in strikes)
                answer_s = max(each.answer_s for each in strikes)
                found = [problem for each in strikes for problem in each.problems]
                if fault.bound_s is not None and error_s > fault.bound_s:
                    found.append(f"the error took {error_s:.2f} s")
                if ready_s > RECOVERY_S:
                    found.append(f"the restart took {ready_s:.2f} s")
                problems += [f"{fault.kind} of {actor}: {problem}" for problem in found]
                recovery = f" + {ready_s:.1f} ({answer_s:.1f})" if fault.kills else ""
                cells[actor] = f"{error_s:.2f}{recovery}"
            bound = f"{fault.bound_s:g}" if fault.bound_s else ""
            _row(fault.kind, *cells.values(), bound + f" + {RECOVERY_S:g}" * fault.kills)
    return problems


async def endure(server: Server, hardship: Hardship) -> list[str]:
    began = time.perf_counter()
    async with open_session() as session:
        async with (traffic := Traffic(server, session)).running():
            await hardship.endure(traffic)
        actors = (await traffic.actors()).values()
    failed = [each.outcome for each in traffic.results if each.outcome.error]
    restarted = [actor for actor in actors if actor["restarts"]]
    gaps = (
        max(actor[f"longest_{kind}_gap_s"] or 0 for actor in actors)
        for kind in ("heartbeat", "progress")
    )
    _row(
        hardship.name,
        f"{time.perf_counter() - began:.0f}",
        len(traffic.results),
        len(failed),
        len(restarted),
        *(f"{gap:.1f}" for gap in gaps),
    )
    causes = [each.error_message for each in failed] + [a["last_exit"]["detail"] for a in restarted]
    return [f"{hardship.name}: {cause}" for cause in dict.fromkeys(causes)]


def _row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench.faults",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    kinds = [*(fault.kind for fault in FAULTS), "ranks", "slowness"]
    parser.add_argument("--only", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--rounds", type=positive, default=2, help="strikes for each cell")
    args = parser.parse_args(argv)
    problems = []
    try:
        for settings, faults, actors in (
            ((), [fault for fault in FAULTS if fault.kind in args.only], ACTORS),
            (RANKED, RANK_FAULTS if "ranks" in args.only else (), RANKS),
        ):
            if faults:
                print("Seconds to the last error + from there to ready (and to a new answer):\n")
                with Server(*_SETTINGS, *settings) as server:
                    problems += asyncio.run(strike_all(server, faults, actors, args.rounds))
                print()
        if "slowness" in args.only:
            gaps = ("longest heartbeat gap, s", "longest progress gap, s")
            _row("hardship", "seconds", "requests", "failed", "restarts", *gaps)
            _row(*["---"] * 7)
            for hardship in HARDSHIPS:
                with Server(*_SETTINGS, *hardship.settings) as server:
                    problems += asyncio.run(endure(server, hardship))
            print()
    except* (LoadError, ServerError) as errors:
        problems += map(str, errors.exceptions)
    print(*problems or ["Every bound held."], f"On {describe_cpu()}.", sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
