"""Vigil's speed through HTTP: beside other servers, beside the machine's limits, and beside itself.

    python -m bench.speed --text llama-server=http://127.0.0.1:9001 --rows stream 16 caches

It starts Vigil itself. The peers are yours to start, on the same cores and with their prompt caches
off, and each is given as NAME=URL. Without --rows, it runs every row that it has the peers for.
"""

import argparse
import asyncio
import sys
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from bench.load import LoadError
from bench.speed import beside_itself, beside_peers, latency, speculation
from bench.speed.flags import make_parser
from bench.speed.side import Side
from bench.speed.stage import HEADLINE_MODEL, OURS, TEXT_MODEL, VISION_MODEL, Stage
from bench.speed.turns import progress
from supervisor.drill.machine import describe_cpu
from supervisor.drill.server import ServerError

# The flags that give peers, and what those serve.
_PEERS = {
    "text": "the model, with weights of 16 bits",
    "int8": "the model, with weights of 8 bits",
    "int4": "the model, with weights of 4 bits",
    "draft": f"the model in 16 bits, with {TEXT_MODEL} as its draft",
    "vision": f"{VISION_MODEL}, at one tile an image",
    "page": f"{VISION_MODEL}, at the model's own size",
}
_BESIDE_PEERS = beside_peers.ROWS | speculation.BESIDE_PEERS
_BESIDE_ITSELF = beside_itself.ROWS | speculation.BESIDE_ITSELF


def _peer(text: str) -> Side:
    name, _, url = text.partition("=")
    if not url.startswith("http") or name in ("", OURS):
        raise argparse.ArgumentTypeError(f"must be NAME=URL, with a name other than {OURS}")
    return Side(name, url)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = make_parser("bench.speed", __doc__, rounds=3)
    parser.add_argument("--model", default=HEADLINE_MODEL, help="default: %(default)s")
    for flag, what in _PEERS.items():
        parser.add_argument(
            f"--{flag}",
            type=_peer,
            action="append",
            default=[],
            metavar="NAME=URL",
            help=f"serves {what}",
        )
    rows = [*_BESIDE_PEERS, *_BESIDE_ITSELF]
    parser.add_argument("--rows", nargs="*", choices=rows, metavar="ROW", help=", ".join(rows))
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draws latency against request rate (matplotlib)"
    )
    args = parser.parse_args(argv)
    lacking = {row for row, (flag, _) in _BESIDE_PEERS.items() if not getattr(args, flag)}
    if args.rows is None:
        args.rows = [row for row in rows if row not in lacking]
    elif lacking := lacking.intersection(args.rows):
        parser.error(f"no peer is given for {', '.join(sorted(lacking))}")
    return args


def _limits(stage: Stage) -> str:
    wide, narrow = stage.peaks.limits(16), stage.peaks.limits(8)
    return f"{wide} in 16 bits, and {narrow.flops_per_s / 1e9:.0f} GOP/s in 8"


async def _greet(stage: Stage) -> None:
    for peer in chain(*stage.peers.values()):
        await peer.greet()
    for peer in stage.peers["vision"]:
        await peer.first_token_s(stage.images(1)())


def _run(stage: Stage, rows: Sequence[str], plot: Path | None) -> None:
    """Runs the rows, and prints those that are finished however the run ends."""
    first: list[beside_peers.Row] = []
    second: list[beside_itself.Row] = []
    try:
        asyncio.run(_greet(stage))
        for row in rows:
            progress(row)
            if row in _BESIDE_PEERS:
                first.append(_BESIDE_PEERS[row][1](stage))
            else:
                second += _BESIDE_ITSELF[row](stage)
        if plot is not None:
            progress("plot")
            latency.plot(latency.measure(stage), plot)
    finally:
        if first:
            print(beside_peers.table(first), end="\n\n")
        if second:
            print(beside_itself.table(second), end="\n\n")
        if first or second:
            limits = f", which reached {_limits(stage)}" if first else ""
            settings = f" With {', '.join(stage.settings)}." if stage.settings else ""
            print(f"On {describe_cpu()}{limits}.{settings}")
            print(f"Medians of {stage.rounds} rounds. A row without a range is one reading.")


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    peers = {flag: getattr(args, flag) for flag in _PEERS}
    stage = Stage(args.rounds, args.set, peers, args.model)
    try:
        with stage.servers:
            _run(stage, args.rows, args.plot)
    except (LoadError, ServerError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
