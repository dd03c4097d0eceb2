"""The drill from end to end: load tests, injected faults and sustained faults, as tables."""

import asyncio
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from supervisor.drill.client import open_session
from supervisor.drill.faults import CORRUPTIONS, FAULTS, Entry, Fault, roles_of
from supervisor.drill.injection import Injection, inject
from supervisor.drill.integrity.trial import corrupt, corrupt_verdicts, note_reported
from supervisor.drill.load_tests import LOAD_TESTS
from supervisor.drill.questions import Question
from supervisor.drill.recovery.measure import RECOVERY, Streams, measure_recovery
from supervisor.drill.server import Server
from supervisor.drill.sustained.trials import SUSTAINED
from supervisor.drill.tables import head, row
from supervisor.drill.traffic import Call, Traffic, complaints

PARTS = (*LOAD_TESTS, *(fault.kind for fault in (*FAULTS, *CORRUPTIONS)), *SUSTAINED, RECOVERY)
RECOVERY_S = 3.0
_EXIT_S = 0.5
# The time allowed from a detector's time-out to the client's error.
_SLACK_S = 1.0
# A third lost request within a minute would restart the actor, as it should.
_MOST_DROPS = 2
_FAULT_PATIENCE_S, LOAD_TEST_PATIENCE_S = 120.0, 3600.0


@dataclass(frozen=True)
class Plan:
    parts: Collection[str]
    rounds: int
    tie: float
    # By role: heartbeat_timeout_s and stall_timeout_s.
    timeouts_s: Mapping[str, tuple[float, float]]
    load_s: float = 0.0
    streams: Streams = field(default_factory=Streams)

    def error_bound_s(self, fault: Fault, role: str) -> float | None:
        heartbeat_s, stall_s = self.timeouts_s[role]
        if not fault.kills:  # the API waits for the longest time-out of any stage
            stall_s = max(each for _, each in self.timeouts_s.values())
        bounds = {"heartbeat": heartbeat_s + _SLACK_S, "progress": stall_s + _SLACK_S}
        return (bounds | {"exit": _EXIT_S})[fault.detector] if fault.detector else None

    def misses(self, fault: Fault, role: str, result: Injection) -> list[str]:
        found, bound_s = [], self.error_bound_s(fault, role)
        if bound_s is not None and result.error_s > bound_s:
            found.append(f"the error took {result.error_s:.2f} s, against {bound_s:g}")
        if result.ready_s > (bound_s := RECOVERY_S + self.load_s):
            found.append(f"the restart took {result.ready_s:.2f} s, against {bound_s:g}")
        return found


class DrillRunner:
    """Runs the drill, prints results as they come, and collects failures in `problems`."""

    def __init__(self, server: Server, plan: Plan) -> None:
        self.problems: list[str] = []
        self._server = server
        self._plan = plan
        self._max_len = server.max_len()
        self._actors = server.actors()

    async def run(self) -> None:
        """Raises LoadError if the drill cannot continue."""
        has_images = "encoder" in roles_of(self._actors)
        load_tests = [name for name in LOAD_TESTS if name in self._plan.parts]
        load_tests = [name for name in load_tests if has_images or name != "image"]
        faults = [fault for fault in FAULTS if fault.kind in self._plan.parts]
        async with open_session(self._server.api_key) as session:
            traffic = Traffic(self._server, session, self._plan.tie, LOAD_TEST_PATIENCE_S)
            await traffic.weigh_words()
            if RECOVERY in self._plan.parts:  # it has a tree to itself
                self.problems += await measure_recovery(traffic, self._plan.streams)
                return
            texts = [traffic.question(48, 32) for _ in range(8)]
            images = [traffic.question(48, 32, image=True) for _ in range(2 * has_images)]
            await traffic.learn([*texts, *images])
            clients = [texts, texts, texts, images or texts]
            if load_tests:
                await self._endure(traffic, clients, load_tests)
            traffic.patience_s = _FAULT_PATIENCE_S + 2 * self._plan.load_s
            traffic.patience_s += max(map(max, self._plan.timeouts_s.values()))
            if faults:
                await self._inject(traffic, clients, faults)
            if corruptions := [each for each in CORRUPTIONS if each.kind in self._plan.parts]:
                await self._corrupt(traffic, clients, corruptions)
            if sustained := [name for name in SUSTAINED if name in self._plan.parts]:
                await self._sustain(traffic, clients, sustained)

    async def _sustain(
        self, traffic: Traffic, clients: list[list[Question]], names: Sequence[str]
    ) -> None:
        head("under retrying clients", "seconds", "requests", "retried", "silent", "wrong")
        for name in names:
            began, first, before = time.perf_counter(), len(traffic.ended), await traffic.actors()
            async with traffic.running(clients, retry=True):
                trial = await SUSTAINED[name](traffic, self._max_len)
            await asyncio.to_thread(self._server.wait_ready)
            calls = traffic.ended[first:]
            failed = [call.outcome for call in calls if call.outcome.error and not call.silent]
            seconds = f"{time.perf_counter() - began:.0f}"
            row(trial.title, seconds, len(calls), len(failed), *_losses(calls))
            errors = [each.error_message for each in failed if each.error not in trial.codes]
            restarted = [
                f"{actor} was restarted: {now['last_exit']['detail']}"
                for actor, now in (await traffic.actors()).items()
                if now["restarts"] != before[actor]["restarts"] + trial.deaths.get(actor, 0)
            ]
            self._note(name, [*trial.problems, *restarted, *errors, *complaints(calls)])
        print()

    async def _endure(
        self, traffic: Traffic, clients: list[list[Question]], names: Sequence[str]
    ) -> None:
        head("load test", "seconds", "requests", "failed", "restarts", "silent", "wrong")
        after = self._actors
        for name in names:
            began, first, before = time.perf_counter(), len(traffic.ended), after
            async with traffic.running(clients):
                title = await LOAD_TESTS[name](traffic, self._max_len)
            calls, after = traffic.ended[first:], await traffic.actors()
            failed = [c.outcome.error_message for c in calls if c.outcome.error and not c.silent]
            restarted = [
                f"{actor} was restarted: {now['last_exit']['detail']}"
                for actor, now in after.items()
                if now["restarts"] > before[actor]["restarts"]
            ]
            seconds = f"{time.perf_counter() - began:.0f}"
            row(title, seconds, len(calls), len(failed), len(restarted), *_losses(calls))
            self._note(name, [*restarted, *failed, *complaints(calls)])
            await asyncio.to_thread(self._server.wait_ready)
        heartbeat_s, progress_s = (
            max(actor[f"longest_{kind}_gap_s"] or 0 for actor in after.values())
            for kind in ("heartbeat", "progress")
        )
        print(f"\nThe longest gaps: {heartbeat_s:.1f} s in heartbeats,", end=" ")
        print(f"and {progress_s:.1f} s in progress.\n")

    async def _inject(
        self, traffic: Traffic, clients: list[list[Question]], faults: Sequence[Fault]
    ) -> None:
        print("Seconds to the last error + from there to ready (and to a new answer):\n")
        head("fault", *self._actors, "bound", "requests", "silent", "wrong")
        for fault in faults:
            first = len(traffic.ended)
            async with traffic.running(clients):
                cells = [await self._cell(traffic, fault, each) for each in self._actors.values()]
            calls = traffic.ended[first:]
            row(fault.kind, *cells, self._bounds(fault), len(calls), *_losses(calls))
            self._note(fault.kind, complaints(calls))
        print()

    async def _corrupt(
        self, traffic: Traffic, clients: list[list[Question]], faults: Sequence[Fault]
    ) -> None:
        """No time is promised, since the checks' intervals stretch with the model."""
        print("Seconds to the verdict + from there to ready:\n")
        head("corruption", *self._actors, "requests", "reported", "silent", "wrong")
        traffic.patience_s, patience_s = LOAD_TEST_PATIENCE_S, traffic.patience_s
        for fault in faults:
            first = len(traffic.ended)
            async with traffic.running(clients):
                cells = [await self._detection(traffic, fault, name) for name in self._actors]
            calls = traffic.ended[first:]
            note_reported(calls, await asyncio.to_thread(corrupt_verdicts, self._server))
            reported = sum(call.grade == "reported" for call in calls)
            row(fault.kind, *cells, len(calls), reported, *_losses(calls))
            self._note(fault.kind, complaints(calls))
        traffic.patience_s = patience_s
        print()

    async def _detection(self, traffic: Traffic, fault: Fault, name: str) -> str:
        if not fault.applies(self._actors[name], self._actors):
            return ""
        results = [await corrupt(traffic, name, fault) for _ in range(self._plan.rounds)]
        self._note(f"{fault.kind} of {name}", [p for each in results for p in each.problems])
        return f"{max(r.found_s for r in results):.1f} + {max(r.ready_s for r in results):.1f}"

    async def _cell(self, traffic: Traffic, fault: Fault, actor: Entry) -> str:
        if not fault.applies(actor, self._actors):
            return ""
        rounds = min(self._plan.rounds, _MOST_DROPS) if fault.kind == "drop" else self._plan.rounds
        injections = []
        for _ in range(rounds):
            injections.append(result := await inject(traffic, actor["name"], fault, self._max_len))
            misses = self._plan.misses(fault, actor["role"], result)
            self._note(f"{fault.kind} of {actor['name']}", [*result.problems, *misses])
        cell = f"{max(each.error_s for each in injections):.2f}"
        if fault.kills:
            ready_s = max(each.ready_s for each in injections)
            cell += f" + {ready_s:.1f} ({max(each.answer_s for each in injections):.1f})"
        return cell if any(each.hurt for each in injections) else f"{cell}, nobody hurt"

    def _bounds(self, fault: Fault) -> str:
        """The fault's time bounds as text. They may differ between stages."""
        bounds_s = {self._plan.error_bound_s(fault, role) for role in roles_of(self._actors)}
        text = " or ".join(f"{each:g}" for each in sorted(filter(None, bounds_s)))
        return f"{text} + {RECOVERY_S + self._plan.load_s:g}" if fault.kills else text

    def _note(self, part: str, problems: Sequence[str]) -> None:
        self.problems += (f"{part}: {problem}" for problem in dict.fromkeys(problems))


def _losses(calls: Sequence[Call]) -> tuple[int, int]:
    return sum(call.silent for call in calls), sum(call.grade == "wrong" for call in calls)
