"""Cache hits under each router.policy, with four prefill replicas and images that recur.

Each pass asks a new question about every image, in a new order. A host's embeddings are cached for
all of its replicas, so the cache that routing can help is each replica's prefix cache.
"""

import argparse
import asyncio
import base64
import random
import sys
from collections.abc import Sequence
from typing import Any

from bench.load import LoadError, positive, run_load
from supervisor.drill.client import open_session
from supervisor.drill.prompts import WORDS, made_up_photo
from supervisor.drill.server import ONE_TILE, Server

POLICIES = ("random", "cache_aware")
_REPLICAS = 4
_AT_ONCE = 4
# Longer than the heartbeat's interval, at which the actors report their counters.
_REPORT_S = 0.6


def question(image: bytes) -> dict[str, Any]:
    url = f"data:image/jpeg;base64,{base64.b64encode(image).decode()}"
    text = {"type": "text", "text": " ".join(random.choices(WORDS, k=8))}
    content = [{"type": "image_url", "image_url": {"url": url}}, text]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1}


async def hit_rates(
    server: Server, passes: Sequence[Sequence[dict[str, Any]]]
) -> list[list[float]]:
    """After each pass: the share of all prompt tokens, and of all images, that were cached."""
    rates = []
    async with open_session() as session:
        for bodies in passes:
            if (report := await run_load(session, server.url, bodies, _AT_ONCE)).failed:
                raise LoadError(report.summary())
            await asyncio.sleep(_REPORT_S)
            rates.append(
                [_rate(server, "prefill", "prefix"), _rate(server, "transfer", "embedding")]
            )
    return rates


def _rate(server: Server, role: str, cache: str) -> float:
    counters = [each["counters"] for each in server.actors().values() if each["role"] == role]
    hits, queries = (sum(c[f"{cache}_{kind}"] for c in counters) for kind in ("hits", "queries"))
    return float(hits / queries)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.routing", description=__doc__)
    parser.add_argument("--images", type=positive, default=48, help="default: %(default)s")
    parser.add_argument("--passes", type=positive, default=8, help="default: %(default)s")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    flags = parser.parse_args(argv)
    images = [made_up_photo() for _ in range(flags.images)]
    passes = [list(map(question, random.sample(images, len(images)))) for _ in range(flags.passes)]
    rates = []
    for policy in POLICIES:
        keys = f"router.policy={policy}", f"prefill.replicas={_REPLICAS}"
        with Server(*keys, *flags.set, conf=ONE_TILE) as server:
            rates.append(asyncio.run(hit_rates(server, passes)))
    print("| questions an image | prefix hits: random | cache_aware | ratio | embedding hits |")
    print("|---|---|---|---|---|")
    for number, (blind, aware) in enumerate(zip(*rates, strict=True), 1):
        ratio = f"{aware[0] / blind[0]:.1f}" if blind[0] else "-"
        embeddings = f"{blind[1]:.0%} and {aware[1]:.0%}"
        print(f"| {number} | {blind[0]:.0%} | {aware[0]:.0%} | {ratio} | {embeddings} |")
    return 0


if __name__ == "__main__":
    sys.exit(main())
