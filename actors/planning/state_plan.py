"""How many pages of recurrent state an engine has, which follows from the size of its KV cache."""

from dataclasses import dataclass
from typing import Self

from actors.planning.devices import MB
from conf.loader import ConfError
from conf.schema import Conf
from npu.config import footprint
from npu.config.cache_spec import PAGES_PER_SEQUENCE
from npu.config.spec import ModelSpec
from npu.distributed.shard import Shard

# Enough for a few requests and their snapshots, however small the KV cache is.
_FEWEST_PAGES = 16
# Beyond its own pages, a sequence has use for one to overlap steps and one for a snapshot.
_USEFUL_PAGES = PAGES_PER_SEQUENCE + 2


@dataclass(frozen=True)
class StatePlan:
    model: ModelSpec
    fewest: int
    most: int

    @classmethod
    def of(cls, conf: Conf, model: ModelSpec, role: str) -> Self:
        """Raises ConfError for a size with which no request could run."""
        engine, page_bytes = conf.engine_for(role), model.state_bytes
        if not page_bytes:
            return cls(model, 0, 0)
        if (size_mb := engine.state_cache_mb) is None:
            return cls(model, _FEWEST_PAGES, _FEWEST_PAGES + _USEFUL_PAGES * engine.max_sequences)
        if (pages := int(size_mb * MB // page_bytes)) < PAGES_PER_SEQUENCE:
            table = "engine" if size_mb == conf.engine.state_cache_mb else role
            least = PAGES_PER_SEQUENCE * page_bytes / MB
            raise ConfError(
                f"{table}.state_cache_mb is {size_mb:g}, but a request needs {least:.3g}"
            )
        return cls(model, pages, pages)

    def pages(self, blocks: int) -> int:
        """The states take as much memory as the KV, within the bounds."""
        if self.fewest == self.most:
            return self.most
        kv_bytes = blocks * self.model.block_size * self.model.kv_bytes_per_token
        return min(max(kv_bytes // self.model.state_bytes, self.fewest), self.most)

    def rank_bytes(self, shard: Shard, blocks: int) -> int:
        return (
            footprint.state_cache_bytes(self.model, shard, self.pages(blocks)) if self.most else 0
        )
