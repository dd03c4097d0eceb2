"""One rank's share of the canary and of scrubbing. All ranks of a replica do theirs together."""

import asyncio
import logging
import random
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from actors.args import EngineArgs
from actors.engine_core.model_worker import ModelWorker
from actors.engine_core.parallel.messages import CheckOrder, RankChecked, RunCanary, ScrubWeights
from actors.engine_core.step import attempt
from actors.integrity.canary import Reading
from actors.integrity.inspector import Inspector
from npu.batch import Batch, PromptChunk, SampledToken, Sampling, SlotState
from npu.config.spec import DTYPE_BYTES
from npu.distributed.outline import Outline
from npu.runner.progress import UNCUT_ROWS
from npu.weights.scrub import checksum, choose_bit
from supervisor.runtime.context import Context

log = logging.getLogger(__name__)

_TOP_LOGPROBS = 8
_POLL_S = 0.05


def canary_steps(vocab: int, slot: int, block: int, *, decodes: bool) -> list[Batch]:
    """A short prompt, and for a decode replica the step after it, which takes other kernels."""
    *prompt, drawn = (vocab * (i + 1) // (UNCUT_ROWS + 2) for i in range(UNCUT_ROWS + 1))
    # The bias fixes the token, so a near tie cannot change the next step. Logprobs do not show it.
    sampling = Sampling(logit_bias={drawn: 1e4}, top_logprobs=min(_TOP_LOGPROBS, vocab))
    state = SlotState(slot, [block], sampling=sampling, tokens=prompt)
    first = Batch([state], prompts=[PromptChunk(slot, prompt, 0, draws=True)])
    return [first, Batch(slots=[slot], positions=[len(prompt)])] if decodes else [first]


class CheckedRank:
    def __init__(
        self,
        context: Context,
        args: EngineArgs,
        model_worker: ModelWorker,
        committed: Callable[[], list[int]],
    ) -> None:
        """`committed` gives the KV blocks among which an injected `flip_kv` chooses."""
        self._committed = committed
        self._args, self._runner, self._ranks = args, model_worker.runner, model_worker.ranks
        self.inspector = Inspector(context, model_worker.worker, self._runner, args.size)
        context.faults.handle("flip_kv", lambda seed: context.spawn(self._flip_kv(seed)))

    async def canary(self, order: RunCanary) -> Reading | Exception:
        """A follower's reading has only its shares."""
        return await self.inspector.run(partial(self._read, order))

    async def obey(self, order: CheckOrder) -> RankChecked:
        rank = self._args.rank
        if isinstance(order, ScrubWeights):
            return RankChecked(rank, *await self.inspector.scrub(from_start=order.from_start))
        reading = await self.canary(order)  # rank 0 learns of a failure in the last collective
        return RankChecked(rank, shares=() if isinstance(reading, Exception) else reading.shares[0])

    async def _flip_kv(self, seed: int | None) -> None:
        while not (blocks := self._committed()):  # noqa: ASYNC110 - it waits for the first request
            await asyncio.sleep(_POLL_S)
        self.inspector.inject(partial(self._flip_in, random.Random(seed).choice(blocks)), seed)

    def _flip_in(self, block: int, seed: int | None) -> None:
        model = self._args.model
        data = bytearray(self._runner.read_kv([block], 0, model.block_size))
        at, bit = choose_bit(len(data), DTYPE_BYTES[model.dtype], seed)
        data[at] ^= 1 << bit
        self._runner.write_kv([block], 0, model.block_size, memoryview(data))
        log.warning("flipped bit %d of byte %d of block %d (injected)", bit, at, block)

    def _read(self, order: RunCanary) -> Reading | Exception:
        args, shares = self._args, list[Tensor]()
        steps = canary_steps(
            args.model.text.vocab, order.slot, args.num_blocks, decodes=args.decodes
        )
        if order.is_traced:
            self._ranks.on_share = lambda share: shares.append(checksum(share))
        # Every step runs even after a failure, since the other ranks may not know of that.
        outcomes = [attempt(self._step, batch) for batch in steps]
        self._ranks.on_share = None
        values = []
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                return outcome
            for token in outcome:
                values += [token.logprob, *(logprob for _, logprob in token.top)]
        return Reading(values, (tuple(torch.stack(shares).cpu().tolist() if shares else ()),))

    def _step(self, batch: Batch) -> list[SampledToken]:
        own = Outline.of(batch).batch() if self._args.rank else batch
        return [each for drawn in self._runner.collect(self._runner.launch(own)) for each in drawn]
