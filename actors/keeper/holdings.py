"""What a keeper holds, for whom, and when it may be freed. Pure: regions are only values here."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from actors.keeper.protocol import Loading, Missing, Region, Weights
from supervisor.ipc.messages import Dependents, Identity


class Holder(NamedTuple):
    """An actor's incarnations that inherit from one another. Only one of them writes at a time."""

    name: str
    lineage: int


@dataclass
class Pool:
    tensors: dict[str, Region] = field(default_factory=dict)
    measurements: dict[str, float] = field(default_factory=dict)
    # By purpose.
    weights_keys: dict[str, str] = field(default_factory=dict)


@dataclass
class _Weights:
    loader: Identity
    slabs: list[Region] = field(default_factory=list)
    # None until the loader has checked them all. Nobody else sees them before that.
    manifest: bytes | None = None


class Holdings:
    def __init__(self) -> None:
        self.pools: dict[Holder, Pool] = {}
        self._weights: dict[str, _Weights] = {}
        # The weights that each actor opened last. They wait for it through a planned restart.
        self._latest: dict[tuple[str, str], str] = {}
        # The regions that nobody will use again. Whoever frees them empties this.
        self.unused: list[Region] = []

    @property
    def weight_sets(self) -> int:
        return len(self._weights)

    def open_weights(
        self, holder: Holder, who: Identity, key: str, purpose: str = ""
    ) -> Weights | Loading | Missing:
        self.pools[holder].weights_keys[purpose] = self._latest[holder.name, purpose] = key
        self._drop_unwanted_weights()
        if (weights := self._weights.get(key)) is None:
            self._weights[key] = _Weights(who)
            return Missing()
        if weights.manifest is None:
            return Loading(weights.loader.name)
        return Weights(weights.slabs, weights.manifest)

    def add_slab(self, loader: Identity, slab: Region) -> None:
        weights = self._loaded_by(loader)
        (self.unused if weights is None else weights.slabs).append(slab)

    def add_tensor(self, holder: Holder, name: str, region: Region) -> None:
        if holder in self.pools:
            self.pools[holder].tensors[name] = region
        else:
            self.unused.append(region)

    def publish(self, loader: Identity, manifest: bytes) -> None:
        if (weights := self._loaded_by(loader)) is not None:
            weights.manifest = manifest

    def forget_loaders(self, gone: Collection[Identity]) -> None:
        """Drops what these had half loaded, so that the next worker loads it afresh."""
        for key, weights in list(self._weights.items()):
            if weights.manifest is None and weights.loader in gone:
                self.unused += self._weights.pop(key).slabs

    def keep_only(self, wanted: Dependents) -> None:
        for holder in list(self.pools):
            if holder.lineage <= wanted.newest and holder.lineage not in wanted.lineages:
                self.unused += self.pools.pop(holder).tensors.values()
        self._latest = {use: key for use, key in self._latest.items() if use[0] in wanted.names}
        self._drop_unwanted_weights()

    def _drop_unwanted_weights(self) -> None:
        wanted = {key for pool in self.pools.values() for key in pool.weights_keys.values()}
        wanted.update(self._latest.values())
        for key in self._weights.keys() - wanted:
            self.unused += self._weights.pop(key).slabs

    def _loaded_by(self, loader: Identity) -> _Weights | None:
        unfinished = (each for each in self._weights.values() if each.manifest is None)
        return next((each for each in unfinished if each.loader == loader), None)
