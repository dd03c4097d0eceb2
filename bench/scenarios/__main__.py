"""Stages one of five failures that were reported against other servers.

    s1  a soak through a store that the traffic would fill many times over
    s2  128 questions about images at once, on two hosts over IPv6
    s3  a rank that hangs in a long prompt, at tensor parallel 4
    s4  JSON schemas that fill the KV cache of a GPTQ-Int8 model
    s5  steps of more than 10 s on a CPU

It prints its figures and then its problems, and exits 1 if there are any.
`python -m bench.scenarios s2 --help` describes one.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence
from functools import partial

from supervisor.drill.client import LoadError
from supervisor.drill.server import ServerError

# Each module has a docstring for its help, `add_flags(parser)`, and `run(flags)`, which prints
# the figures and returns the problems. Only the chosen one is imported, since some load torch.
SCENARIOS = {
    "s1": "store_soak",
    "s2": "image_crowd",
    "s3": "hung_rank",
    "s4": "schema_crowd",
    "s5": "long_steps",
}

_Parser = partial(argparse.ArgumentParser, formatter_class=argparse.RawDescriptionHelpFormatter)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    chooser = _Parser(prog="python -m bench.scenarios", description=__doc__)
    chooser.add_argument("scenario", choices=SCENARIOS)
    name = chooser.parse_args(words[:1]).scenario

    scenario = importlib.import_module(f"bench.scenarios.{SCENARIOS[name]}")
    parser = _Parser(prog=f"{chooser.prog} {name}", description=scenario.__doc__)
    parser.add_argument("--short", action="store_true", help="the form for CI, on a tiny model")
    scenario.add_flags(parser)
    try:
        problems = scenario.run(parser.parse_args(words[1:]))
    except (LoadError, ServerError) as error:
        problems = [str(error)]
    for problem in problems:
        print(f"PROBLEM: {problem}")
    if not problems:
        print(f"{name.upper()}: all held.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
