"""Vigil with a model that does no work, which shows what all the rest can carry.

    python -m bench.speed.stand_in --conf conf/epd.toml

It takes the flags of `python -m supervisor`. The API, the scheduler, the mailboxes and the
hand-over are the real ones, and the KV that crosses has its true size. With no weights and no
logits, it has no keeper, no integrity checks and no speculation.
"""

import sys
from collections.abc import Callable
from unittest.mock import patch

from actors.engine_core.actor import EngineCore
from npu.batch import Batch, SampledToken
from npu.config.spec import ModelSpec
from npu.weights.watch import Watch
from supervisor.__main__ import main

# Ordinary words and parts of words, in the usual vocabularies.
TOKENS = range(1000, 2000)
_SETTINGS = ("memory.keeper=false", "supervisor.integrity_interval_s=0", "speculation.method=none")


class IdleModel:
    description = "a stand-in that does no work"
    numerics = "none"
    is_asynchronous = False

    def __init__(self, spec: ModelSpec, **_: object) -> None:
        self.watch = Watch(lambda _: None)

    def warm_up(self) -> None:
        pass

    def capture_graphs(self) -> None:
        pass

    def launch(self, batch: Batch) -> Batch:
        return batch

    def collect(self, batch: Batch) -> list[list[SampledToken]]:
        ends = [position + 1 for position in batch.positions]
        ends += [chunk.end if chunk.draws else 0 for chunk in batch.prompts]
        return [[SampledToken(TOKENS[end % len(TOKENS)], 0.0)] if end else [] for end in ends]

    def new_kv_staging(self, size: int) -> memoryview:
        return memoryview(bytearray(size))

    def mark_kv_writes(self) -> Callable[[], bool]:
        return lambda: True

    def read_kv(self, *_: object) -> None:
        pass

    def write_kv(self, *_: object) -> None:
        pass


class IdleEngine(EngineCore):
    async def start(self) -> None:
        with patch("actors.engine_core.model_worker.LanguageRunner", IdleModel):
            await super().start()


if __name__ == "__main__":
    sys.argv += [f"--set={each}" for each in _SETTINGS]
    with patch.dict("actors.topology._ENTRIES", engine_core="bench.speed.stand_in:IdleEngine"):
        sys.exit(main())
