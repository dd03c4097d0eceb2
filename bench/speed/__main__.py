"""Vigil's speed through HTTP: beside other servers, beside the machine's limits, and beside itself.

    python -m bench.speed --text llama-server=http://127.0.0.1:9001 --rows stream 16 caches

It starts Vigil itself. The peers are yours to start, on the same cores and with their prompt caches
off, and each is given as NAME=URL. Of each kind, give llama-server first: `int8` and `gap` are set
against that one. Without --rows, it runs every row that it has the peers for.
"""

import argparse
import asyncio
import sys
from collections.abc import Sequence
from pathlib import Path

from bench.load import LoadError
from bench.speed import beside_itself, beside_peers, latency
from bench.speed.flags import make_parser
from bench.speed.side import Side
from bench.speed.stage import OURS, TEXT_MODEL, VISION_MODEL, Stage
from bench.speed.turns import progress
from supervisor.drill.machine import describe_cpu
from supervisor.drill.server import ServerError

_VISION_ROWS = ("image", "images", "gap")


def _peer(text: str) -> Side:
    name, _, url = text.partition("=")
    if not url.startswith("http") or name in ("", OURS):
        raise argparse.ArgumentTypeError(f"must be NAME=URL, with a name other than {OURS}")
    return Side(name, url)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = make_parser("bench.speed", __doc__, rounds=3)
    for flag, what in (
        ("--text", f"{TEXT_MODEL}, with weights of 16 bits or more"),
        ("--int8", f"{TEXT_MODEL}, with weights of 8 bits"),
        ("--vision", f"{VISION_MODEL}, at one tile an image"),
    ):
        parser.add_argument(
            flag, type=_peer, action="append", default=[], metavar="NAME=URL", help=f"serves {what}"
        )
    rows = [*beside_peers.ROWS, *beside_itself.ROWS]
    parser.add_argument("--rows", nargs="*", choices=rows, metavar="ROW", help=", ".join(rows))
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draws latency against request rate (matplotlib)"
    )
    args = parser.parse_args(argv)
    lacking = {row for row in beside_peers.ROWS if not _peers_of(row, args)}
    if args.rows is None:
        args.rows = [row for row in rows if row not in lacking]
    elif lacking := lacking.intersection(args.rows):
        parser.error(f"no peer is given for {', '.join(sorted(lacking))}")
    return args


def _peers_of(row: str, args: argparse.Namespace) -> list[Side]:
    if row in _VISION_ROWS:
        return list(args.vision)
    return [*args.text, *args.int8] if row == "int8" else list(args.text)


async def _greet(stage: Stage) -> None:
    for peer in (*stage.text_peers, *stage.int8_peers, *stage.vision_peers):
        await peer.greet()
    for peer in stage.vision_peers:
        await peer.first_token_s(stage.images(1)())


def _run(stage: Stage, rows: Sequence[str], plot: Path | None) -> None:
    """Runs the rows, and prints those that are finished however the run ends."""
    first: list[beside_peers.Row] = []
    second: list[beside_itself.Row] = []
    try:
        if any(row in beside_peers.ROWS for row in rows):
            progress(f"the machine reaches {stage.limits}")
        asyncio.run(_greet(stage))
        for row in rows:
            progress(row)
            if row in beside_peers.ROWS:
                first.append(beside_peers.ROWS[row](stage))
            else:
                second += beside_itself.ROWS[row](stage)
        if plot is not None:
            progress("plot")
            latency.plot(latency.measure(stage), plot)
    finally:
        if first:
            print(beside_peers.table(first), end="\n\n")
        if second:
            print(beside_itself.table(second), end="\n\n")
        if first or second:
            limits = f", which reached {stage.limits}" if first else ""
            settings = f" With {', '.join(stage.settings)}." if stage.settings else ""
            print(f"On {describe_cpu()}{limits}.{settings}")
            print(f"Medians of {stage.rounds} rounds. A row without a range is one reading.")


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    stage = Stage(args.rounds, args.set, args.text, args.int8, args.vision)
    try:
        with stage.servers:
            _run(stage, args.rows, args.plot)
    except (LoadError, ServerError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
