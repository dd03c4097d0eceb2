"""The command line of a benchmark that starts a server and measures it in rounds."""

import argparse
from collections.abc import Sequence

from bench.load import positive


def parse_flags(module: str, doc: str | None, argv: Sequence[str] | None) -> argparse.Namespace:
    return make_parser(module, doc).parse_args(argv)


def make_parser(module: str, doc: str | None, rounds: int = 5) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m {module}",
        description=doc,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--rounds", type=positive, default=rounds, help="default: %(default)s")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="passed on to the server"
    )
    return parser
