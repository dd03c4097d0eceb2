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
    # Of all the ranks together: one page of state, and one block of KV.
    page_bytes: int
    block_bytes: int
    fewest: int
    most: int

    @classmethod
    def of(cls, conf: Conf, model: ModelSpec, role: str) -> Self:
        """Raises ConfError for a size with which no request could run."""
        engine, page_bytes = conf.engine_for(role), model.state_bytes
        sizes = page_bytes, model.block_size * model.kv_bytes_per_token
        if not page_bytes:
            return cls(*sizes, 0, 0)
        if (size_mb := engine.state_cache_mb) is None:
            return cls(*sizes, _FEWEST_PAGES, _FEWEST_PAGES + _USEFUL_PAGES * engine.max_sequences)
        if (pages := int(size_mb * MB // page_bytes)) < PAGES_PER_SEQUENCE:
            table = "engine" if size_mb == conf.engine.state_cache_mb else role
            least = PAGES_PER_SEQUENCE * page_bytes / MB
            raise ConfError(
                f"{table}.state_cache_mb is {size_mb:g}, but a request needs {least:.3g}"
            )
        return cls(*sizes, pages, pages)

    def pages(self, blocks: int) -> int:
        """The states take as much memory as the KV, within the bounds."""
        if self.fewest == self.most:
            return self.most
        return min(max(blocks * self.block_bytes // self.page_bytes, self.fewest), self.most)

    def rank_bytes(self, shard: Shard, blocks: int) -> int:
        return footprint.state_cache_bytes(self.page_bytes, shard, self.pages(blocks))
