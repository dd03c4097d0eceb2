"""How a running tree may change: its shape at other counts of replicas, and the memory for it."""

import copy
import dataclasses
import socket
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Self

import msgspec
from msgspec.structs import replace

from actors.planning.devices import Placement, replica_counts
from actors.planning.memory_plan import Sizes
from actors.planning.needs import Device, Need, kept_twice
from actors.planning.reload_plan import Footprint
from actors.topology import build_tree
from conf.loader import ConfError
from conf.schema import Conf
from npu.config.spec import ModelSpec
from supervisor.tree.reconfigure import Impossible
from supervisor.tree.spec import STANDBY, GroupSpec


class Scaling:
    """The supervisor's `Blueprint`. Every engine of a role has the KV cache that the first had."""

    def __init__(
        self,
        conf: Conf,
        model: ModelSpec,
        listener: socket.socket | None = None,
        own_host: str | None = None,
        kept: Mapping[str, Placement] = {},
    ) -> None:
        """The workers in `kept` go onto those cards, unless the conf names theirs."""
        self._own_host, self._model, self._listener = own_host, model, listener
        self.configure(conf)
        self.counts: Mapping[str, int] = replica_counts(conf, model)
        self._sizes = sizes = Sizes.of(self._conf, model, kept=kept)
        if not conf.prefill.replicas:
            with suppress(ConfError):  # it is raised again if prefill is ever asked for
                later = Sizes.of(self._scaled({"prefill": 1}), model).kv_blocks
                self._sizes = dataclasses.replace(sizes, kv_blocks=later | sizes.kv_blocks)

    @property
    def placements(self) -> Mapping[str, Placement]:
        return self._sizes.placements

    def configure(self, conf: Conf) -> None:
        """Takes a conf that differs in no key of the workers."""
        own_host = self._own_host
        if any(own_host in stage.hosts for stage in conf.stages.values()):
            # If that host had two names, its cards would be assigned twice.
            here = {r: replace(s, hosts=[own_host]) for r, s in conf.stages.items() if not s.hosts}
            conf = replace(conf, **here)
        self._conf = conf

    def again(self, conf: Conf, counts: Mapping[str, int]) -> Self:
        """A copy with the same caches and cards, which begins with `counts` and such a conf."""
        twin = copy.copy(self)
        twin.configure(conf)
        twin.counts = dict(counts)
        return twin

    def footprint(self, counts: Mapping[str, int]) -> Footprint:
        *cards, host = Sizes.of(self._scaled(counts), self._model, kept=self.placements).devices
        replicas = {f"{role}-{index}": role for role in counts for index in range(counts[role])}
        return Footprint(cards or [host], self._sizes.kv_blocks, replicas, bool(cards))

    def tree(self, counts: Mapping[str, int]) -> GroupSpec:
        try:
            conf, sizes = self._scaled(counts), self._placed(counts)
            return build_tree(conf, self._model, self._listener, sizes, self._own_host)
        except ConfError as error:
            raise Impossible(str(error)) from None

    def adopt(self, counts: Mapping[str, int]) -> None:
        self._sizes = self._placed(counts)

    def fits(self, counts: Mapping[str, int], doubled: Collection[str]) -> bool:
        if any(name.startswith("keeper-") for name in doubled):
            return False  # its workers would have to be there twice as well
        *cards, host = Sizes.of(
            self._scaled(counts), self._model, kept=self._sizes.placements
        ).devices
        if cards:  # a successor goes onto its predecessor's cards
            return all(_with_twins(card, doubled).fits(self._sizes.kv_blocks) for card in cards)
        # On the host, a successor is one more replica, which maps the same weights as the others.
        twins = Counter(name.rpartition("-")[0] for name in doubled)
        more = {role: count + twins[role] for role, count in counts.items()}
        [host] = Sizes.of(self._scaled(more, checked=False), self._model).devices
        arenas = twins["transfer"] * (self._sizes.embedding_bytes + self._sizes.kv_bytes)
        needs = *host.needs, Need("a second store", "", head_room=arenas)
        return dataclasses.replace(host, needs=needs).fits(self._sizes.kv_blocks)

    def _placed(self, counts: Mapping[str, int]) -> Sizes:
        placements = Sizes.of(
            self._scaled(counts), self._model, kept=self._sizes.placements
        ).placements
        return dataclasses.replace(self._sizes, placements=placements)

    def _scaled(self, counts: Mapping[str, int], *, checked: bool = True) -> Conf:
        stages = {}
        for role, count in counts.items():
            stage = stages[role] = replace(self._conf.stages[role], replicas=count)
            try:
                if checked:
                    msgspec.convert({"replicas": count}, type(stage))
            except msgspec.ValidationError as error:
                expected = str(error).partition(" - ")[0].replace("Expected `int`", "must be")
                raise ConfError(f"the replicas of {role} {expected}, and not {count}") from None
        return replace(self._conf, **stages)


def _with_twins(card: Device, doubled: Collection[str]) -> Device:
    """A replica's standby ends as its planned successor starts, so it has no twin."""
    twins = [need for need in card.needs if need.name.partition(".")[0] in doubled]
    needs = (*card.needs, *(need for need in twins if not need.name.endswith(STANDBY)))
    return dataclasses.replace(card, needs=needs, shared=kept_twice(needs))
