"""First-token time with decode on a second host and a store between, against one host's.

The hosts are network namespaces, so it needs root, the `ray` extra and the store's server.
"""

import asyncio
import statistics
import sys
from collections.abc import Sequence

from bench.hosts.namespaces import Network
from bench.hosts.ray_cluster import RayCluster
from bench.hosts.stores import BACKENDS, Store
from bench.speed.flags import make_parser
from bench.speed.side import Side
from bench.speed.turns import take_turns
from conf.loader import load
from npu.config import hub
from supervisor.drill.machine import describe_cpu
from supervisor.drill.prompts import Prompts, made_up_photo
from supervisor.drill.server import ONE_TILE, Server

# Words in the prompt, whether it has an image, and repeats in a round: a short time is noisier.
WORKLOADS = {"32 words": (32, False, 3), "512 words": (512, False, 1), "an image": (32, True, 1)}


async def measure(one: Side, two: Side, rounds: int) -> list[str]:
    """A row of the table for each workload."""
    rows, sides = [], {side.name: side.first_token_s for side in (one, two)}
    for side in (one, two):
        await side.run([Prompts([made_up_photo()]).messages(8)], 2)
    for name, (words, with_image, turns) in WORKLOADS.items():
        prompts = Prompts([made_up_photo()] if with_image else [])
        result = await take_turns(
            sides,
            lambda: [prompts.messages(words)],  # noqa: B023
            rounds * turns,
            more_is_better=False,
        )
        times = " | ".join(f"{1000 * statistics.median(s):.0f} ms" for s in result.figures.values())
        low, middle, high = (pick(result.ratios) for pick in (min, statistics.median, max))
        rows.append(f"| {name} | {times} | {middle:.2f} ({low:.2f} to {high:.2f}) |")
    return rows


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("bench.two_hosts", __doc__, rounds=5)
    parser.add_argument("--store", choices=BACKENDS, default=BACKENDS[0])
    flags = parser.parse_args(argv)
    if obstacle := RayCluster.obstacle() or Store.obstacle(flags.store):
        print(obstacle, file=sys.stderr)
        return 2
    model = load(None, flags.set).model.name
    hub.fetch_weights(model, hub.locate(model), lambda: None)  # the namespaces reach no hub
    with (
        Network("a", "b") as network,
        RayCluster(network) as ray,
        Store(flags.store, network["a"]) as store,
        ray.serve(*flags.set, *store.keys, "decode.hosts=['b']", conf=ONE_TILE) as two,
        Server(*flags.set, env=ray.env, conf=ONE_TILE) as one,
    ):
        sides = Side("one host", one.url), Side("two hosts", two.url)
        rows = asyncio.run(measure(*sides, flags.rounds))
        received_mb = network["b"].traffic()[0] / 2**20
    print(f"| prompt | one host | two hosts, {flags.store} | ratio |\n|---|---|---|---|")
    print(*rows, sep="\n")
    print(f"\nMedians of {flags.rounds} rounds on {describe_cpu()}.", end=" ")
    print(f"Decode's host received {received_mb:.0f} MB.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
