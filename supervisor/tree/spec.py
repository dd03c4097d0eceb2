"""Child specs: the description of a tree, as plain values."""

import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

import msgspec

Strategy = Literal["one_for_one", "one_for_all", "rest_for_one"]
# Ends the name under which operators see an actor's standby.
STANDBY = ".standby"


class Timeouts(msgspec.Struct, frozen=True):
    heartbeat_interval_s: float = 0.25
    heartbeat_timeout_s: float = 2.0
    stall_timeout_s: float = 3.0
    # The longest time without progress inside each announced phase.
    load_timeout_s: float = 120.0
    warm_up_timeout_s: float = 60.0
    compile_timeout_s: float = 600.0


@dataclass(frozen=True)
class Intensity:
    """A replica may restart `max_restarts` times in `window_s` of the time that it was ready."""

    max_restarts: int = 5
    window_s: float = 600.0
    # How long a tree that has served keeps trying while a vital node has no replica ready.
    give_up_after_s: float = 600.0


@dataclass(frozen=True)
class Environment:
    """What a process starts with. Actors with equal environments share a fork server."""

    preload: tuple[str, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()
    # Never forked: a spare process does the imports ahead of time, and becomes the actor.
    spawn: bool = False


@dataclass(frozen=True)
class ActorSpec:
    name: str
    # "module:Class". A string, so that the supervisor never imports an actor's dependencies.
    entry: str
    args: msgspec.Struct | None = None
    kind: str = "actor"
    role: str = "actor"
    devices: tuple[str, ...] = ()
    # The hosts that the actor may run on, in order of preference. Empty means the supervisor's.
    hosts: tuple[str, ...] = ()
    timeouts: Timeouts = field(default_factory=Timeouts)
    environment: Environment = field(default_factory=Environment)
    # The actors, or whole groups, whose Up, Down and Reaped this one receives.
    monitors: tuple[str, ...] = ()
    # The actor sends work to those that it monitors, so it also receives Leaving and the Census.
    dispatches: bool = False
    # Not started until `Supervisor.provide` is called with this name.
    needs: str | None = None
    # Held by the supervisor and lent to each incarnation, so that it outlives them.
    listener: socket.socket | None = None
    # The tree cannot serve without this actor, and gives up if it stays failed.
    vital: bool = False
    # A successor is started in advance, and waits to take over.
    standby: bool = False

    @property
    def places(self) -> tuple[str, ...]:
        """`hosts`, with "" for the supervisor's."""
        return self.hosts or ("",)


@dataclass(frozen=True)
class GroupSpec:
    """A group of children with a restart strategy, as in OTP.

    When a child dies, `one_for_one` restarts it and `one_for_all` restarts every child.
    `rest_for_one` restarts it and the children after it, which start only once it is ready.

    Groups nest. A group handles the deaths of its own actors, and is restarted whole when its
    parent's strategy says so. In a group that holds groups, an actor with `devices` takes with it
    only the actors that use one of those devices on its host.
    """

    name: str
    strategy: Strategy
    children: "tuple[ActorSpec | GroupSpec, ...]"
    # The tree cannot serve without one of the children, and gives up if all of them stay failed.
    vital: bool = False


Node = ActorSpec | GroupSpec


def walk(node: Node) -> Iterator[Node]:
    yield node
    if isinstance(node, GroupSpec):
        for child in node.children:
            yield from walk(child)


def actors(node: Node) -> list[ActorSpec]:
    return [each for each in walk(node) if isinstance(each, ActorSpec)]


def parents(root: GroupSpec) -> Mapping[str, GroupSpec]:
    groups = (node for node in walk(root) if isinstance(node, GroupSpec))
    return {child.name: group for group in groups for child in group.children}


def replicas(node: Node) -> dict[str, Node]:
    """What restarts as one, by name: a lone actor, or a group of actors that end together."""
    if isinstance(node, ActorSpec) or (node.strategy != "one_for_one" and not _nests(node)):
        return {node.name: node}
    return {name: each for child in node.children for name, each in replicas(child).items()}


def dependencies(root: GroupSpec) -> Iterator[tuple[ActorSpec, ActorSpec, bool]]:
    """Each actor whose death ends one of another replica, that one, and whether it starts later."""
    for group in walk(root):
        if isinstance(group, ActorSpec) or group.strategy == "one_for_one" or not _nests(group):
            continue
        is_ordered = group.strategy == "rest_for_one"
        for index, owner in enumerate(group.children):
            if isinstance(owner, ActorSpec):
                for sibling in group.children[index + 1 :] if is_ordered else group.children:
                    others = (each for each in actors(sibling) if each is not owner)
                    yield from ((owner, each, is_ordered) for each in others if _near(owner, each))


def _nests(group: GroupSpec) -> bool:
    return any(isinstance(child, GroupSpec) for child in group.children)


def _near(owner: ActorSpec, other: ActorSpec) -> bool:
    shares_device = not owner.devices or bool({*owner.devices} & {*other.devices})
    return shares_device and bool({*owner.places} & {*other.places})


def draw(node: Node) -> list[str]:
    """The tree as lines of text."""
    if isinstance(node, ActorSpec):
        return [node.name]
    lines = [f"{node.name} ({node.strategy})"]
    for child in node.children:
        branch, indent = ("└── ", "    ") if child is node.children[-1] else ("├── ", "│   ")
        first, *rest = draw(child)
        lines += [branch + first, *(indent + line for line in rest)]
    return lines
