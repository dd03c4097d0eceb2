"""Which replicas can serve now, and which of them gets a piece of work."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

from actors.api.errors import Fault
from actors.api.lifecycle.attempt import Replica
from actors.api.lifecycle.prefix_key import History, PrefixKey
from actors.api.lifecycle.request_state import RequestState
from actors.api.routing.policies import RoutingPolicy
from actors.args import ApiArgs
from actors.messages import Failed
from supervisor.ipc.messages import Census, Down, Identity
from supervisor.runtime.clock import AwakeClock

# A resumed request outlasts the first back-offs, however short router.stage_wait_s is.
_LEAST_RESUME_WAIT_S = 5.0
# How long a request with a long context waits for the replica that inherits its KV.
_HEIR_WAIT_S = 1.0
# A census comes five times a second. An older one is no evidence of progress.
_CENSUS_VALID_S = 1.0


class Router:
    def __init__(self, args: ApiArgs, clock: AwakeClock) -> None:
        self._clock = clock
        self._stage_wait_s = args.router.stage_wait_s
        self._census, self._census_at = Census(), clock.now()
        self.policy = RoutingPolicy(args.router.policy)
        self._expected: Mapping[str, int] = args.replicas
        self.why_down: Mapping[str, str] = {}
        self._cache_blocks = {
            "prefill": args.prefill_capacity // args.model.block_size,
            "decode": args.decode_capacity // args.model.block_size,
        }
        self._ready: defaultdict[str, list[Replica]] = defaultdict(list)
        self._leaving: list[Replica] = []
        self._yet_to_start = set(args.replicas)
        self._last_down: dict[tuple[str, str | None], Down] = {}
        self._changed = asyncio.Event()
        self._keeps_kv = args.keeps_kv
        # By name: what a dead engine's cache held, which its successor inherits.
        self._histories: dict[str, History] = {}

    def replicas(self) -> list[Replica]:
        return [replica for stage in (*self._ready.values(), self._leaving) for replica in stage]

    def add(self, replica: Replica) -> None:
        if blocks := self._cache_blocks.get(replica.role):
            replica.history.most_marks = blocks
        if self._keeps_kv and (history := self._histories.pop(replica.who.name, None)):
            replica.history = history
        self._ready[replica.role].append(replica)
        self._yet_to_start.discard(replica.role)
        self._changed.set()

    def retire(self, who: Identity) -> Replica | None:
        """Gives `who` no new work. Its current work is still audited, and fails with its Down."""
        if (replica := self._take(who)) is not None:
            self._leaving.append(replica)
        return replica

    def remove(self, down: Down) -> Replica | None:
        self._yet_to_start.discard(down.role)  # only an actor that was ready has a Down
        self._last_down[down.role, None] = down
        if (replica := self._take(down.who)) is not None:
            self._last_down[down.role, replica.host] = down
            if down.role in self._cache_blocks and down.origin.reason != "requested":
                self._histories[down.who.name] = replica.history
        return replica

    def expect(self, census: Census) -> None:
        """Makes readiness ignore the stages that scaling added or removed, even in a later API."""
        self._expected, self.why_down = census.replicas, census.why_down
        self._yet_to_start.intersection_update(census.starting)
        self._census, self._census_at = census, self._clock.now()
        self._changed.set()

    def retry_after_s(self) -> int:
        """When every stage that requests need should be back, going by its last load time."""
        left_s = (
            load_s - self._census.loading_s.get(role, 0.0)
            for role, load_s in self._census.last_load_s.items()
            if role != "prefill" and self._expected.get(role) and not self._ready[role]
        )
        return max(1, math.ceil(max(left_s, default=0)))

    def can_serve(self) -> bool:
        return bool(self._ready["decode"]) and not self._yet_to_start

    def degraded(self) -> list[str]:
        return [role for role, count in self._expected.items() if len(self._ready[role]) < count]

    def candidates(self, role: str, host: str | None = None) -> list[Replica]:
        """The role's replicas that have a transfer actor on their host, or all if none has."""
        stage = [each for each in self._ready[role] if host in (None, each.host)]
        served = {each.host for each in self._ready["transfer"]}
        return [each for each in stage if each.host in served] or stage

    def choose(self, candidates: list[Replica], prefix_key: PrefixKey) -> Replica:
        """Picks a replica. The caller must give it the work, or claim it, before its next await."""
        chosen = self.policy.choose(candidates, prefix_key)
        self.policy.record(chosen, prefix_key)
        return chosen

    async def heir_of(self, dead: Identity, state: RequestState, *, waits: bool) -> list[Replica]:
        """The decode replica that has inherited the KV of `dead`, if it is or soon gets ready."""

        def heirs() -> list[Replica]:
            named = (each for each in self.candidates("decode") if each.who.name == dead.name)
            return [each for each in named if each.who != dead]

        if not self._keeps_kv:
            return []
        with suppress(TimeoutError), state.waiting_here(f"{dead.name} to restart"):
            async with self._clock.timeout(_HEIR_WAIT_S):
                while waits and dead.name in self._histories:
                    self._changed.clear()
                    await self._changed.wait()
        return heirs()

    async def least_loaded(
        self, role: str, state: RequestState, host: str | None = None
    ) -> Replica:
        """Picks a replica for work that is too light to count in the routing policy."""
        return min(await self.ready(role, state, host), key=lambda each: each.load)

    async def ready(self, role: str, state: RequestState, host: str | None = None) -> list[Replica]:
        """The candidates. Waits for a stage that is restarting, and raises Fault if none comes.

        A new request waits for router.stage_wait_s. For a resumed request, the time in which a
        successor makes progress does not count.
        """
        if candidates := self.candidates(role, host):
            return candidates
        resumed = any(each.resumed for each in state.siblings)
        left_s = max(self._stage_wait_s, _LEAST_RESUME_WAIT_S) if resumed else self._stage_wait_s
        began_at = self._clock.now()
        with state.waiting_here(f"{'an' if role == 'encoder' else 'a'} {role} replica to start"):
            while left_s > 0:
                since, excused = self._clock.now(), resumed and self._is_loading(role)
                self._changed.clear()
                with suppress(TimeoutError):
                    async with self._clock.timeout(_CENSUS_VALID_S if excused else left_s):
                        await self._changed.wait()
                if candidates := self.candidates(role, host):
                    return candidates
                if excused:
                    # that time does not count against the queue's deadline either
                    state.served_s += self._clock.now() - since
                else:
                    left_s -= self._clock.now() - since
        waited_s = round(self._clock.now() - began_at) if resumed else self._stage_wait_s
        message = f"no {role} replica was ready within {waited_s:g} s; {self._why_none(role, host)}"
        raise Fault(Failed(state.name, "stage_unavailable", message))

    def _is_loading(self, role: str) -> bool:
        is_recent = self._clock.now() - self._census_at < _CENSUS_VALID_S
        return is_recent and role in self._census.loading_s

    def _why_none(self, role: str, host: str | None) -> str:
        if leaving := [each.who.name for each in self._leaving if each.role == role]:
            return f"{leaving[0]} is draining, at the operator's wish"
        down = self._last_down.get((role, host)) or self._last_down.get((role, None))
        if down is None:
            return self.why_down.get(role, "the model is still loading")
        death, latest = Failed.by(down, "").message, self.why_down.get(role, "")
        # Its successors may have failed since, for a reason of their own.
        return death if not latest or down.origin.detail in latest else f"{death}; {latest}"

    def _take(self, who: Identity) -> Replica | None:
        for stage in (*self._ready.values(), self._leaving):
            for replica in stage:
                if replica.who == who:
                    stage.remove(replica)
                    return replica
        return None
