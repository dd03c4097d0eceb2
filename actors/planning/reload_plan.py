"""The order in which a reload starts and stops replicas, so that memory always holds them. Pure."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from actors.planning.devices import Placement
from actors.planning.needs import Device, Need, kept_twice

# A pipeline is complete with one replica of each. Decode can prefill for itself.
ESSENTIAL = ("decode", "encoder")


@dataclass(frozen=True)
class Start:
    """Starts replicas of the new generation, and waits until they are ready."""

    replicas: tuple[str, ...]


@dataclass(frozen=True)
class Stop:
    """Stops a replica of the old generation. Its requests move to another of that generation."""

    replica: str


@dataclass(frozen=True)
class Switch:
    """Gives the new requests to the new generation."""


@dataclass(frozen=True)
class Drain:
    """Waits for the old generation's last request, and stops the rest of its workers."""


Step = Start | Stop | Switch | Drain


@dataclass(frozen=True)
class Footprint:
    """One generation's memory plan."""

    devices: Sequence[Device]
    kv_blocks: Mapping[str, int]
    # The role of each replica that runs, or is to run.
    replicas: Mapping[str, str]
    on_cards: bool = False

    def pipeline(self) -> list[str]:
        """The fewest replicas with which any request can be served."""
        firsts = {role: name for name, role in reversed(list(self.replicas.items()))}
        return [firsts[role] for role in ESSENTIAL if role in firsts]

    def without(self, stopped: Collection[str]) -> Self:
        kept = {name: role for name, role in self.replicas.items() if name not in stopped}
        return replace(self, replicas=kept)

    def count(self, role: str, among: Collection[str]) -> int:
        return sum(self.replicas[name] == role for name in among)

    def part(self, device: Device, running: Collection[str]) -> Need:
        """What this generation takes of `device` while only these replicas run."""
        homes = {need.name.partition(".")[0] for need in device.needs if need.role}
        present = [need for need in device.needs if need.name.partition(".")[0] in running]
        if self.on_cards and not present:
            return Need("a generation", "")
        others = [need for need in device.needs if not need.role]
        # Each replica after the first maps weights that are in memory already.
        later = max(len(homes.intersection(running)) - 1, 0)
        shared = device.shared * later // (len(homes) - 1) if len(homes) > 1 else device.shared
        if any(need.kept_as for need in present):  # a keeper's copies are known exactly
            shared = kept_twice(present)
        part = replace(device, needs=(*present, *others), shared=shared)
        used = part.used(self.kv_blocks) if present else 0
        return Need("a generation", "", weights=used, head_room=part.head_room)


def plan(old: Footprint, new: Footprint) -> list[Step]:
    """Keeps a complete pipeline for each generation that has requests, if any order can."""
    running, started = list(old.replicas), list[str]()
    if not excess(old, running, new, new.replicas):
        return [Start(tuple(new.replicas)), Switch(), Drain()]
    steps: list[Step] = []
    for replica in dict.fromkeys([*new.pipeline(), *new.replicas]):
        while running and excess(old, running, new, [*started, replica]):
            if spare := _spare(old, running, new, [*started, replica]):
                running.remove(spare)
                steps.append(Stop(spare))
            else:
                running.clear()
                steps += [Drain()] if Switch() in steps else [Switch(), Drain()]
        started.append(replica)
        if steps and isinstance(last := steps[-1], Start):
            steps[-1] = Start((*last.replicas, replica))
        else:
            steps.append(Start((replica,)))
        # New requests go to the generation with more decode replicas.
        is_larger = new.count("decode", started) >= old.count("decode", running)
        if is_larger and Switch() not in steps and {*new.pipeline()} <= {*started}:
            steps.append(Switch())
    return steps + [step for step in (Switch(), Drain()) if step not in steps]


def has_pause(steps: Sequence[Step], new: Footprint) -> bool:
    """Whether new requests would reach the new generation before it can serve them."""
    before = steps[: steps.index(Switch())]
    started = {name for step in before if isinstance(step, Start) for name in step.replicas}
    return not started.issuperset(new.pipeline())


def excess(
    old: Footprint, running: Collection[str], new: Footprint, started: Collection[str]
) -> int:
    """The bytes by which these replicas of both generations overflow their devices."""
    olds, total = {device.name: device for device in old.devices}, 0
    for device in new.devices:
        if (before := olds.get(device.name)) is not None:
            parts = old.part(before, running), new.part(device, started)
            both = replace(device, needs=parts, shared=0)
            total += max(both.used({}) - min(both.budget, both.memory - both.head_room), 0)
    return total


def on_free_cards(
    wanted: Mapping[str, Placement], taken: Collection[Placement], memories: Sequence[int]
) -> dict[str, Placement]:
    """Moves the workers of each card that is `taken` to an unused card of the same size, if any."""
    used = {*taken, *wanted.values()}
    free = defaultdict(list)
    for host in {placement.host for placement in wanted.values()}:
        for card, memory in enumerate(memories):
            if Placement(host, card) not in used:
                free[host, memory].append(Placement(host, card))
    moves = {}
    for placement in sorted({*wanted.values()} & {*taken}):
        if cards := free[placement.host, memories[placement.card]]:
            moves[placement] = cards.pop(0)
    return {name: moves.get(placement, placement) for name, placement in wanted.items()}


def _spare(old: Footprint, running: list[str], new: Footprint, started: list[str]) -> str | None:
    """The old replica whose stop makes the most room, among those that its pipeline can spare."""

    def without(name: str) -> int:
        return excess(old, [each for each in running if each != name], new, started)

    spares = [
        name
        for name in running
        if old.replicas[name] not in ESSENTIAL or old.count(old.replicas[name], running) > 1
    ]
    best = min(spares, key=without, default=None)
    return best if best and without(best) < excess(old, running, new, started) else None
