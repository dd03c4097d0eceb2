"""The real engine actors, with a runner that loads no weights and records each step."""

import os
import sys
import time
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import msgspec
import torch
from torch import Tensor

from actors.args import EngineArgs
from actors.engine_core.actor import EngineCore
from actors.engine_core.integrity.rank import CheckedRank
from actors.engine_core.parallel.follower import Follower
from actors.engine_core.parallel.messages import RunCanary
from actors.integrity.canary import Reading
from bench.real_size.operators import launches_at_attention
from bench.real_size.runtime import Collectives, Event
from bench.real_size.shared import (
    FOLDER_VARIABLE,
    Ring,
    RingPeers,
    StepRecord,
    resumed_in,
    weights_read,
)
from bench.real_size.tensors import Rank
from npu.batch import Batch, SampledToken
from npu.config.spec import ModelSpec
from npu.runner.language import LanguageRunner, StepHandle
from npu.weights.loader import Checkpoint
from supervisor.runtime.context import Context

# From the leader's launch of a step until a follower has its order.
ORDER_S = 200e-6


class _NoWeights(Checkpoint):
    def __init__(self, is_successor: bool, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._read_by = weights_read(Path(os.environ[FOLDER_VARIABLE]))[is_successor:]

    def _open(self) -> dict[str, Any]:
        return {}

    def _check(self, name: str, shape: tuple[int, ...], dtypes: Any) -> torch.dtype:
        return self._dtype

    def _block(self, name: str, rows: range, columns: range, dtype: torch.dtype) -> Tensor:
        self._read_by[0] += len(rows) * len(columns) * dtype.itemsize
        return torch.empty(len(rows), len(columns), dtype=dtype, device="meta")


class TimedRunner(LanguageRunner):
    # A canary's steps get no record. Their time and launches count with the next step.
    in_canary = False

    def __init__(self, args: EngineArgs, incarnation: int, spec: ModelSpec, **options: Any) -> None:
        super().__init__(spec, **options)
        folder, role = Path(os.environ[FOLDER_VARIABLE]), "decode" if args.decodes else "prefill"
        Rank.card.peers = RingPeers(folder, f"{role}.{incarnation}", args.rank, args.size)
        # A group polls while it waits, which is waiting and not the step's work.
        self._backend.pace.wait = Event.synchronize
        self._orders, self._launched = Ring(folder / f"{role}.{incarnation}.orders"), 0
        self._log = None if args.rank else (folder / f"{role}.steps").open("ab", buffering=0)
        self._running: deque[Batch] = deque()
        self._launches_per_layer = 0
        self._resumed_in = resumed_in(folder) if incarnation and not args.rank else None
        self._ready_at = 0.0

    def capture_graphs(self) -> None:
        super().capture_graphs()
        with Rank.clock as now:
            self._ready_at = now

    def warm_up(self) -> None:
        super().warm_up()  # its last step is an eager one of as many sequences as may decode
        self._launches_per_layer = launches_at_attention[1] - launches_at_attention[0]

    def launch(self, batch: Batch) -> StepHandle:
        with Rank.clock as now:
            if self._ranks.rank:
                Rank.clock.wait_until(self._orders.read(self._launched)[0] + ORDER_S)
            else:
                self._orders.write(self._launched, now)
            self._launched += 1
            self._running.append(batch)
        return super().launch(batch)

    def collect(self, handle: StepHandle) -> list[list[SampledToken]]:
        tokens = super().collect(handle)
        with Rank.clock:
            batch = self._running.popleft()
            record = StepRecord(
                time.monotonic(),
                len(batch.slots),
                batch.rows - len(batch.slots),
                batch.draws > 0,
                Rank.clock.host_s,
                Rank.card.launches,
                *Event.latest,
                self._launches_per_layer,
            )
            if self._resumed_in is not None and len(batch.slots) == self._steps.max_sequences:
                self._resumed_in[0], self._resumed_in = record.card_at - self._ready_at, None
            if self._log is not None and not TimedRunner.in_canary:
                self._log.write(msgspec.json.encode(record) + b"\n")
        return tokens


_read_canary = CheckedRank._read


def _unrecorded_canary(rank: CheckedRank, order: RunCanary) -> Reading | Exception:
    with patch.object(TimedRunner, "in_canary", True):
        return _read_canary(rank, order)


def _use_stand_ins(args: EngineArgs, incarnation: int) -> None:
    """Installs the stand-ins for the lifetime of this worker's process."""
    stand_ins = {
        "actors.engine_core.model_worker.LanguageRunner": partial(TimedRunner, args, incarnation),
        "npu.runner.language.Checkpoint": partial(_NoWeights, incarnation > 0),
        "npu.distributed.group.open_process_group": Collectives,
        "npu.distributed.group.Group.all_agree": lambda _, assents: assents,
        "npu.backends.opening.self_test": lambda *_: (),
        # StepSize uses real time, in which the stand-in's own slowness would shrink every step.
        "actors.engine_core.step_size.StepSize.tokens": lambda *_, **__: sys.maxsize,
        "npu.runner.kv_cache.KVCache.check_round_trip": lambda _: None,
        "npu.kept.checksums.BlockChecksums.check_itself": lambda *_: None,
        "npu.weights.scrub.WeightScrubber._sums_wrap": lambda _: True,
        "actors.engine_core.integrity.rank.CheckedRank._read": _unrecorded_canary,
        "actors.engine_core.integrity.rank.checksum": lambda _: torch.zeros(
            (), device="cpu"
        ).long(),
        "actors.keeper.client.memory.KeptMemory._why_not_shared": lambda *_: "",
    }
    for name, stand_in in stand_ins.items():
        patch(name, stand_in).start()


class TimedLeader(EngineCore):
    def __init__(self, context: Context, args: EngineArgs) -> None:
        _use_stand_ins(args, context.who.incarnation)
        super().__init__(context, args)


class TimedFollower(Follower):
    def __init__(self, context: Context, args: EngineArgs) -> None:
        _use_stand_ins(args, context.who.incarnation)
        super().__init__(context, args)
