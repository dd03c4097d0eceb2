"""Which replicas can serve now, and which of them gets a piece of work."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping

from actors.api.errors import Fault
from actors.api.lifecycle.request_state import Replica, RequestState
from actors.api.routing.policies import PrefixKey, RoutingPolicy
from actors.args import ApiArgs
from actors.messages import Failed
from supervisor.ipc.messages import Census, Down, Identity
from supervisor.runtime.clock import AwakeClock

STAGE_WAIT_S = 5.0


class Router:
    def __init__(self, args: ApiArgs, clock: AwakeClock) -> None:
        self._clock = clock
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

    def replicas(self) -> list[Replica]:
        return [replica for stage in (*self._ready.values(), self._leaving) for replica in stage]

    def add(self, replica: Replica) -> None:
        if blocks := self._cache_blocks.get(replica.role):
            replica.history.most_marks = blocks
        self._ready[replica.role].append(replica)
        self._yet_to_start.discard(replica.role)
        self._changed.set()

    def retire(self, who: Identity) -> Replica | None:
        """It gets no new work. What it has is still audited, and fails with its Down."""
        if (replica := self._take(who)) is not None:
            self._leaving.append(replica)
        return replica

    def remove(self, down: Down) -> Replica | None:
        self._yet_to_start.discard(down.role)  # only an actor that was ready has a Down
        self._last_down[down.role, None] = down
        if (replica := self._take(down.who)) is not None:
            self._last_down[down.role, replica.host] = down
        return replica

    def expect(self, census: Census) -> None:
        """Readiness waits for no stage that scaling has added or removed, even in a later API."""
        self._expected, self.why_down = census.replicas, census.why_down
        self._yet_to_start.intersection_update(census.starting)

    def can_serve(self) -> bool:
        return bool(self._ready["decode"]) and not self._yet_to_start

    def degraded(self) -> list[str]:
        return [role for role, count in self._expected.items() if len(self._ready[role]) < count]

    def candidates(self, role: str, host: str | None = None) -> list[Replica]:
        """Those with a transfer actor beside them, if there are any: the others cannot use it."""
        stage = [each for each in self._ready[role] if host in (None, each.host)]
        served = {each.host for each in self._ready["transfer"]}
        return [each for each in stage if each.host in served] or stage

    def choose(self, candidates: list[Replica], prefix_key: PrefixKey) -> Replica:
        """The caller gives it the work, or claims it, before it next waits."""
        chosen = self.policy.choose(candidates, prefix_key)
        self.policy.record(chosen, prefix_key)
        return chosen

    async def least_loaded(
        self, role: str, state: RequestState, host: str | None = None
    ) -> Replica:
        """For work that is too light to count as a replica's turn."""
        return min(await self.ready(role, state, host), key=lambda each: each.load)

    async def ready(self, role: str, state: RequestState, host: str | None = None) -> list[Replica]:
        """The candidates. Waits a little for a stage that is restarting, and then raises Fault."""
        if candidates := self.candidates(role, host):
            return candidates
        try:
            with state.waiting_here(
                f"{'an' if role == 'encoder' else 'a'} {role} replica to start"
            ):
                async with self._clock.timeout(STAGE_WAIT_S):
                    while not (candidates := self.candidates(role, host)):
                        self._changed.clear()
                        await self._changed.wait()
                    return candidates
        except TimeoutError:
            down = self._last_down.get((role, host)) or self._last_down.get((role, None))
            why = Failed.by(down, state.id).message if down else "the model is still loading"
            if leaving := [each.who.name for each in self._leaving if each.role == role]:
                why = f"{leaving[0]} is draining, at the operator's wish"
            message = f"no {role} replica was ready within {STAGE_WAIT_S:g} s; {why}"
            raise Fault(Failed(state.id, "stage_unavailable", message)) from None

    def _take(self, who: Identity) -> Replica | None:
        for stage in (*self._ready.values(), self._leaving):
            for replica in stage:
                if replica.who == who:
                    stage.remove(replica)
                    return replica
        return None
