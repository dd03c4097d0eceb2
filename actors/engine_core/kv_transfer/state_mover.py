"""Hands over a recurrent state as if it were KV: its layers stand for tokens, a page for blocks."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from actors.args import EngineArgs
from actors.engine_core.kv_transfer.mover import Mover
from actors.engine_core.kv_transfer.resharding import own_slices
from actors.engine_core.parallel.messages import MoveKv
from actors.engine_core.request_state import EngineRequest
from actors.transfer.client import Store
from npu.runner.language import LanguageRunner

Command = TypeVar("Command", bound=MoveKv)


class StateMover:
    def __init__(self, runner: LanguageRunner, kv_mover: Mover, args: EngineArgs) -> None:
        self._runner, model, states = runner, args.model, args.model.text.states
        self._layers, shape = len(states), states[0]
        # A chunk is as large as one of KV, which the plan has fitted to the store, or is one layer.
        layers = args.chunk_tokens * model.kv_bytes_per_token * len(states) // model.state_bytes
        self.mover = replace(
            kv_mover,
            cache=self,
            head_slices=own_slices(args, lambda shard: shard.share(shape.key_heads)),
            head_bytes=shape.head_bytes,
            chunk_tokens=max(layers, 1),
            cache_key=f"{kv_mover.cache_key}/state",
        )

    def command(self, kind: type[Command], request: EngineRequest, store: Store) -> Command:
        """Moves the state after the request's whole prompt."""
        page = request.sequence.states[len(request.sequence.tokens)]
        return kind(request.id, store.who, [page], 0, self._layers, is_state=True)

    def read_kv(
        self, blocks: list[int], start: int, end: int, heads: range, into: memoryview
    ) -> None:
        self._runner.read_state(blocks[0], range(start, end), heads, into)

    def write_kv(
        self, blocks: list[int], start: int, end: int, data: memoryview, heads: range
    ) -> None:
        self._runner.write_state(blocks[0], range(start, end), heads, data)

    def mark_kv_writes(self) -> Callable[[], bool]:
        return self._runner.mark_kv_writes()
