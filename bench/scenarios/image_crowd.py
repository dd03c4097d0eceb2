"""128 questions about the text in images at once, on two hosts over IPv6.

In the report, two requests waited for ever in an encoder that went on serving others, and the
score fell. Here each answer must be the one that the same question gets when it is asked alone.

The hosts are network namespaces, so it needs root, the `ray` extra and the store's server.
"""

import argparse
import asyncio
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bench.checkpoints import builders
from bench.hosts.namespaces import Network
from bench.hosts.ray_cluster import RayCluster
from bench.hosts.stores import BACKENDS, Store
from bench.load import Report, positive, run_load
from bench.scenarios import checks
from bench.scenarios.questions import Question, about_photos, about_signs
from conf.loader import load
from npu.config import hub
from supervisor.drill.client import LoadError, open_session
from supervisor.drill.server import Server

_CONF = "conf/epd-two-hosts.toml"
_OUTPUT_TOKENS = 24
_SHORT_OUTPUT_TOKENS = 6
# A CPU takes seconds for an image, so the last request waits far longer than the default allows.
_WAIT_S = 1800


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--questions", type=positive, default=128, help="default: %(default)s")
    add(
        "--photos",
        type=Path,
        metavar="FOLDER",
        help="images, and a questions.csv with the columns file, question and answer. "
        "The other questions are about rendered words",
    )
    add("--store", choices=BACKENDS, default="datasystem", help="default: %(default)s")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="passed on to the server")


def run(flags: argparse.Namespace) -> list[str]:
    if obstacle := RayCluster.obstacle() or Store.obstacle(flags.store):
        raise LoadError(obstacle)
    questions = about_photos(flags.photos)[: flags.questions] if flags.photos else []
    photos = len(questions)
    questions += about_signs(flags.questions - photos)

    with tempfile.TemporaryDirectory(prefix="s2-") as folder:
        tiny = [f"model.name={builders.qwen2_5_vl(Path(folder))}"] if flags.short else []
        # In 16 bits, the size of a batch can tip a near tie between two tokens.
        settings = [*tiny, "model.dtype=float32", f"api.queue_timeout_s={_WAIT_S}", *flags.set]
        model = load(_CONF, settings).model.name
        hub.fetch_weights(model, hub.locate(model), lambda: None)  # the namespaces reach no hub
        with (
            Network("a", "b", ipv6=True) as network,
            RayCluster(network) as ray,
            Store(flags.store, network["a"]) as store,
            ray.serve(*settings, *store.keys, f"api.host={ray.head.address}", conf=_CONF) as server,
        ):
            print(
                f"{'A random Qwen2.5-VL' if flags.short else model} at {server.url}, with decode "
                f"on host {server.actors()['decode-0']['host']} and {flags.store} at "
                f"{store.address}.\n{photos} photos and {len(questions) - photos} rendered signs."
            )
            problems = asyncio.run(_ask(server, questions, short=flags.short))
            print(f"Decode's host received {network['b'].traffic()[0] / 2**20:.0f} MB.")
            return problems


def judge(questions: Sequence[Question], crowd: Report, alone: Report, *, reads: bool) -> list[str]:
    """`reads` is false for a model with random weights, which scores nothing."""
    problems = checks.failures(crowd.outcomes, "questions at once")
    problems += checks.failures(alone.outcomes, "lone questions")
    scores = []
    for name, report in {f"{len(questions)} at once": crowd, "One at a time": alone}.items():
        answers = zip(questions, report.outcomes, strict=True)
        scores.append(sum(question.is_answered_by(outcome.text) for question, outcome in answers))
        print(
            f"{name}: {scores[-1]} right ({100 * scores[-1] / len(questions):.2f}%), "
            f"{len(report.failed)} failed, in {report.wall_s:.0f} s."
        )
    pairs = [(a.text, b.text) for a, b in zip(crowd.outcomes, alone.outcomes, strict=True)]
    differing = [(a, b) for a, b in pairs if a != b]
    print(f"Answers that differ: {len(differing)}.")
    if scores[0] != scores[1]:
        problems.append(f"{scores[0]} answers were right at once, and {scores[1]} one at a time")
    problems += [f"an answer was {a!r} in the crowd, and {b!r} alone" for a, b in differing[:5]]
    if reads and not scores[1]:
        problems.append("the model read nothing rightly, so equal scores prove nothing")
    if len(questions) > 1 and len({lone for _, lone in pairs}) == 1:
        problems.append("every question got the same answer, so a mix-up would not show")
    return problems


async def _ask(server: Server, questions: Sequence[Question], *, short: bool) -> list[str]:
    fields = {"max_tokens": _SHORT_OUTPUT_TOKENS if short else _OUTPUT_TOKENS, "temperature": 0}
    async with open_session() as session:

        async def ask_all(concurrency: int) -> Report:
            bodies = [{"messages": question.messages(), **fields} for question in questions]
            return await run_load(session, server.url, bodies, concurrency, _WAIT_S)

        crowd, alone = await ask_all(len(questions)), await ask_all(1)
    problems = judge(questions, crowd, alone, reads=not short) + await checks.leaks(server)
    actors = server.actors()
    encoded = await checks.counted(server, "encoder", "started", 2 * len(questions))
    print(f"Images encoded: {encoded}. Restarts: {sum(a['restarts'] for a in actors.values())}.")
    if encoded != 2 * len(questions):
        problems.append(f"{encoded} images were encoded, where cold caches need each one twice")
    return problems + checks.restarts(server)
