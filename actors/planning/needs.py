"""The memory plan: what each actor takes of its device, decided before anything is allocated.

Arithmetic over bytes, free of torch. A device's *budget* holds its actors' weights, activations
and KV. Their head-room, for what no formula counts, lies outside it.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

DEFAULT_FRACTION = 0.9


@dataclass(frozen=True)
class Need:
    """One actor's bytes, apart from its KV cache."""

    name: str
    role: str
    weights: int = 0
    activations: int = 0
    head_room: int = 0
    # The size of one KV block. Every actor of a role has the same number of blocks.
    block_bytes: int = 0
    # The bytes of recurrent state that go with a number of blocks. They count as KV.
    state_bytes: Callable[[int], int] = lambda blocks: 0
    # Names its weights, if a keeper holds them. Actors on one device then share one copy.
    kept_as: str = ""

    def kv(self, blocks: Mapping[str, int]) -> int:
        count = blocks.get(self.role, 0)
        return self.block_bytes * count + self.state_bytes(count) if count else 0


def kept_twice(needs: Sequence[Need]) -> int:
    """The bytes of these actors' weights that their keeper holds only once."""
    # Of those that share a name, the largest also has a draft model, and counts.
    kept = sorted((need for need in needs if need.kept_as), key=lambda need: need.weights)
    return sum(need.weights for need in kept) - sum({n.kept_as: n.weights for n in kept}.values())


@dataclass(frozen=True)
class Device:
    name: str
    memory: int
    needs: tuple[Need, ...]
    # None: DEFAULT_FRACTION, or less if the head-room needs it.
    fraction: float | None = None
    # By how much the actors' weights overlap, since they map the same files or kept memory.
    shared: int = 0

    @property
    def weights(self) -> int:
        return sum(need.weights for need in self.needs) - self.shared

    @property
    def activations(self) -> int:
        return sum(need.activations for need in self.needs)

    @property
    def head_room(self) -> int:
        return sum(need.head_room for need in self.needs)

    @property
    def budget(self) -> int:
        if self.fraction is not None:
            return int(self.memory * self.fraction)
        return max(min(int(self.memory * DEFAULT_FRACTION), self.memory - self.head_room), 0)

    def kv(self, blocks: Mapping[str, int]) -> int:
        return sum(need.kv(blocks) for need in self.needs)

    def used(self, blocks: Mapping[str, int]) -> int:
        """The bytes of the budget that are in use."""
        return self.weights + self.activations + self.kv(blocks)

    def fits(self, blocks: Mapping[str, int]) -> bool:
        return self.used(blocks) <= min(self.budget, self.memory - self.head_room)

    def blocks_each(self, roles: Sequence[str], given: Mapping[str, int]) -> int | None:
        """How many blocks the budget has for each of `roles`, beside `given`. None: any number."""
        if not (least := sum(need.block_bytes for need in self.needs if need.role in roles)):
            return None
        room = self.budget - self.used(given)
        counts = range(1, room // least + 1)

        def kv_bytes(count: int) -> int:
            return self.kv(dict.fromkeys(roles, count))

        return bisect_right(counts, room, key=kv_bytes)


def assign_blocks(
    devices: Sequence[Device], fixed: Mapping[str, int], most: Mapping[str, int]
) -> dict[str, int]:
    """The KV blocks of each role: those in `fixed` as they are, and the others up to their `most`.

    The other caches grow equally, and each stops when a device that it is on is full.
    """
    blocks, growing = dict(fixed), list(most)

    def reach(role: str) -> int:
        own = (device for device in devices if device.kv({role: 1}))
        return min(most[role], *(device.blocks_each(growing, blocks) or 0 for device in own))

    while growing:
        first = min(growing, key=reach)
        blocks[first] = reach(first)
        growing.remove(first)
    return blocks
