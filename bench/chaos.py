"""A soak of mixed traffic with cancellations, and a seeded random fault every 10 to 20 s.

python -m bench.chaos --on-failure resume

It serves the default model in float32, with two replicas of each stage and random routing. One
fault in five has a second at the same time, and one in five is followed by a kill during the
restart. Keepers get faults too. The restart settings are the defaults, and clients retry.

Each leg begins with a corrupted worker. It goes on by rotation with a flood and a reload during
which a worker is killed, with frozen auxiliary processes, and with more kills of one decode replica
than max_restarts allows.

Each error and each restart must have an injected fault behind it, and nothing may grow. Each answer
must be the one that the tree gave when idle, unless a `corrupt` verdict has listed it. With
`resume`, a request may fail only by a fault of the API, corruption, a third fault that hits it, or
a back-off; so `nan` and `oom`, which are not resumed, are left out. It exits 1 on a problem.
"""

import argparse
import asyncio
import itertools
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from urllib.error import HTTPError

from bench.load import positive
from bench.soak.blame import (
    BACKING_OFF,
    LOST,
    Failure,
    InjectedFault,
    Verdict,
    false_verdicts,
    missed_injected_faults,
    unexplained,
)
from bench.soak.legs import PATIENCE_S, run_legs
from bench.soak.mix import make_questions
from bench.soak.readings import LEGS
from bench.soak.reloads import ChangingConf
from supervisor.drill.client import LoadError, open_session
from supervisor.drill.faults import CORRUPTIONS, FAULTS, Entry, Fault
from supervisor.drill.integrity.trial import corrupt, corrupt_verdicts, note_reported
from supervisor.drill.machine import describe_cpu
from supervisor.drill.questions import TIE_FLOAT32, Question
from supervisor.drill.server import Server, ServerError
from supervisor.drill.sustained.trials import KILLS, Trial, flood, freeze_auxiliaries
from supervisor.drill.traffic import Traffic

_SETTINGS = (
    *(f"{stage}.replicas=2" for stage in ("encoder", "prefill", "decode")),
    "model.dtype=float32",
    "router.policy=random",
    "admin.faults=true",
    # The caches are full after the first minutes, so they evict and preempt.
    "engine.kv_cache_mb=48",
    "transfer.capacity_mb=32",
)
_KILL = FAULTS[0]
_REASONS = {"request_lost": LOST, "failed": BACKING_OFF}


class Chaos:
    def __init__(
        self, flags: argparse.Namespace, questions: list[Question], conf: ChangingConf
    ) -> None:
        self.injected_faults: list[InjectedFault] = []
        self.verdicts: list[Verdict] = []
        self.problems: list[str] = []
        self.end = 0.0  # of the traffic
        self._flags = flags
        self._questions = questions
        self._conf = conf
        self._corruptions = itertools.cycle(CORRUPTIONS)
        self._random = random.Random(flags.seed)
        self._openings = itertools.cycle((self._flood, self._freeze, self._kill_repeatedly))
        resume = flags.on_failure == "resume"
        self._faults = [each for each in FAULTS if not (resume and each.code == "device_error")]

    async def leg(self, traffic: Traffic) -> None:
        texts = [question for question in self._questions if question.photo is None]
        clients = [texts, texts, texts, self._questions, self._questions]
        async with traffic.running(clients, retry=True):
            canceller = asyncio.create_task(self._cancel(traffic))
            try:
                await self._corrupt(traffic)
                verdicts = await asyncio.to_thread(corrupt_verdicts, traffic.server)
                end = time.monotonic() + 60 * self._flags.minutes / self._flags.legs
                await next(self._openings)(traffic)
                end = max(end, time.monotonic() + 1)  # on a slow machine too, it has one fault
                while (now := time.monotonic()) < end:
                    gap_s = self._flags.gap_s * self._random.uniform(1, 2)
                    await self._inject(traffic)
                    await asyncio.sleep(now + gap_s - time.monotonic())
            finally:
                canceller.cancel()
                await asyncio.wait([canceller])
            if not canceller.cancelled():
                canceller.result()
            self.end = time.time()
        note_reported(traffic.ended, verdicts)
        await self._note_verdicts(traffic)

    async def _corrupt(self, traffic: Traffic) -> None:
        """No other fault comes meanwhile: a death could end the corruption before any check."""
        await self._settle(traffic)
        actors, fault = await traffic.actors(), next(self._corruptions)
        name = self._random.choice([n for n in sorted(actors) if fault.applies(actors[n], actors)])
        self.injected_faults.append(InjectedFault(time.time(), name, fault))
        found = await corrupt(traffic, name, fault)
        self._note(Trial(f"{fault.kind} of {name}, found in {found.found_s:.1f} s", found.problems))

    async def _flood(self, traffic: Traffic) -> None:
        self._note(await flood(traffic, await asyncio.to_thread(traffic.server.max_len)))
        reloading = asyncio.create_task(asyncio.to_thread(self._conf.reload, traffic.server))
        # The old generation is the one that the admin port shows until the new one is ready.
        await self._inflict(traffic, "decode-1", _KILL, lambda it: it["state"] == "ready")
        self._note(Trial("a reload", await reloading))

    async def _freeze(self, traffic: Traffic) -> None:
        self._note(await freeze_auxiliaries(traffic, 0))

    async def _kill_repeatedly(self, traffic: Traffic) -> None:
        pid = None
        for _ in range(KILLS):
            when = partial(_is_successor, pid)
            pid = await self._inflict(traffic, "decode-0", _KILL, when)

    async def _settle(self, traffic: Traffic) -> None:
        """Gives every actor work, so that no fault injected in the last leg is still pending."""
        if self.injected_faults:
            for call in [traffic.ask(question) for question in self._questions]:
                await call.end()
            await asyncio.to_thread(traffic.server.wait_ready)

    def _note(self, trial: Trial) -> None:
        print(trial.title, file=sys.stderr, flush=True)
        self.problems += trial.problems

    async def _cancel(self, traffic: Traffic) -> None:
        while True:
            call = traffic.ask(random.choice(self._questions))
            try:
                await asyncio.sleep(random.expovariate(1))
            finally:
                call.task.cancel()
            await asyncio.sleep(1)

    async def _inject(self, traffic: Traffic) -> None:
        actors, kind = await traffic.actors(), self._random.random()
        # The choice does not depend on the tree's state, so a seed always gives the same faults.
        names = self._random.sample(sorted(actors), 2 if kind < 0.2 else 1)
        for name in names:
            fault = self._random.choice(
                [f for f in self._faults if f.applies(actors[name], actors)]
            )
            pid = await self._inflict(traffic, name, fault, lambda it: it["state"] == "ready")
        if kind > 0.8 and fault.kills:
            await self._inflict(traffic, name, _KILL, lambda it: it["pid"] not in (None, pid))

    async def _inflict(
        self, traffic: Traffic, name: str, fault: Fault, when: Callable[[Entry], bool]
    ) -> int:
        """Injects the fault, and returns the id of the process that got it."""

        def attempt() -> int | None:
            if not when(actor := traffic.server.actors()[name]):
                return None
            injected = InjectedFault(time.time(), name, fault)
            try:
                fault.inflict(traffic.server, actor)
            except (ProcessLookupError, HTTPError):  # an earlier fault just killed the actor
                return None
            self.injected_faults.append(injected)
            return int(actor["pid"])

        return await traffic.until(f"a moment for {fault.kind} of {name}", attempt)

    async def _note_verdicts(self, traffic: Traffic) -> None:
        """Collects the verdicts after each leg, since the server keeps only its latest events."""
        since = self.verdicts[-1].at if self.verdicts else 0
        self.verdicts += (
            Verdict(
                e["time"],
                e["actor"],
                _REASONS.get(e["event"], e["reason"]),
                e["detail"],
                e["requests"],
            )
            for e in (await traffic.admin("/admin/events"))["events"]
            if e["event"] in ("verdict", *_REASONS) and e["time"] > since
        )


def _is_successor(pid: int | None, actor: Entry) -> bool:
    return bool(actor["state"] == "ready" and actor["pid"] != pid)


async def soak(server: Server, flags: argparse.Namespace, conf: ChangingConf) -> list[str]:
    questions = make_questions(flags.questions, varied=True)
    async with open_session() as session:
        await Traffic(server, session, TIE_FLOAT32, PATIENCE_S).learn(questions)
    chaos, epoch = Chaos(flags, questions, conf), time.time() - time.perf_counter()
    calls, problems = await run_legs(server, TIE_FLOAT32, flags.legs, chaos.leg)
    failures = [
        Failure(c.id, epoch + c.sent_at, epoch + c.ended_at, code, c.outcome.error_message)
        for c in calls
        if (code := c.outcome.error) and not c.silent
    ]
    injected_faults, verdicts = chaos.injected_faults, chaos.verdicts
    kinds = ", ".join(
        f"{n} {kind}" for kind, n in Counter(b.fault.kind for b in injected_faults).items()
    )
    false, missed = (
        false_verdicts(injected_faults, verdicts),
        missed_injected_faults(injected_faults, verdicts, chaos.end),
    )
    errors = unexplained(injected_faults, verdicts, failures, resume=flags.on_failure == "resume")
    print(f"{len(injected_faults)} injected faults: {kinds}. {conf.reloads} reloads.")
    print(f"{sum(verdict.is_death for verdict in verdicts)} restarts.", end=" ")
    print(f"False verdicts: {len(false)}. Faults missed: {len(missed)}.", end=" ")
    print(f"Errors with no excuse: {len(errors)}.")
    return [*problems, *chaos.problems, *false, *missed, *errors]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench.chaos",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--on-failure", choices=("fail", "resume"), default="fail")
    parser.add_argument("--minutes", type=float, default=30, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=1, help="of the faults")
    parser.add_argument("--gap-s", type=float, default=10, help="the least time between faults")
    parser.add_argument("--legs", type=int, choices=range(3, 100), default=LEGS, metavar="N")
    parser.add_argument("--questions", type=positive, default=20, help="different ones")
    parser.add_argument("--log", type=Path, metavar="FILE", help="keeps the server's log there")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="passed on to the server"
    )
    flags = parser.parse_args(argv)
    try:
        settings = *_SETTINGS, f"router.on_failure={flags.on_failure}", *flags.set
        with tempfile.TemporaryDirectory(prefix="vigil-soak-") as folder:
            conf = ChangingConf(Path(folder))
            with Server(*settings, conf=str(conf.path)) as server:
                try:
                    problems = asyncio.run(soak(server, flags, conf))
                finally:
                    if flags.log:
                        flags.log.write_text(server.log())
    except (LoadError, ServerError) as error:
        problems = [str(error)]
    print(*problems or ["All held."], f"On {describe_cpu()}.", sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
