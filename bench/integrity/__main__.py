"""Measures canaries and scrubbing on a real server. It exits 1 if a bound is missed.

python -m bench.integrity detect --trials 100      99% of seeded faults are found within 10 s
python -m bench.integrity soak --dtype float16     no false verdict in 30 minutes under load
python -m bench.integrity cost                     under 3% of throughput
python -m bench.integrity idle                     an idle tree takes under 5% of a core
"""

import argparse
import asyncio
import sys
from collections.abc import Sequence

from bench.integrity import cost, verdicts
from bench.load import positive
from supervisor.drill.client import LoadError
from supervisor.drill.machine import describe_cpu
from supervisor.drill.server import ServerError

_MEASURES = {"detect": verdicts.detect, "soak": verdicts.soak, "cost": cost.busy, "idle": cost.idle}
_MINUTES = {"soak": 30.0, "cost": 4.0, "idle": 2.0}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench.integrity",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("measure", choices=_MEASURES)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--quantization", help="as model.quantization")
    parser.add_argument("--minutes", type=float, help=f"default: {_MINUTES}")
    parser.add_argument("--trials", type=positive, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the first trial")
    parser.add_argument("--bound-s", type=float, default=10, help="on the time to detect")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="passed on to the server"
    )
    flags = parser.parse_args(argv)
    flags.minutes = flags.minutes or _MINUTES.get(flags.measure)
    settings = [f"model.name={flags.model}", f"model.dtype={flags.dtype}"]
    settings += [f"model.quantization={flags.quantization}"] if flags.quantization else []
    settings += ["admin.faults=true", "supervisor.max_restarts=1000000", *flags.set]
    try:
        problems = asyncio.run(_MEASURES[flags.measure](settings, flags))
    except (LoadError, ServerError) as error:
        problems = [str(error)]
    print(*problems or ["All held."], f"On {describe_cpu()}.", sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
