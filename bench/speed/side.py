"""One server in a comparison, and the workloads that it is timed on."""

import asyncio
import itertools
import json
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from bench.load import LoadError, Report, run_load
from bench.speed.turns import Reading
from supervisor.drill.client import Outcome, open_session, stream_chat
from supervisor.drill.prompts import Chat, Prompts

# An ordinary token. A stream of nothing else has text in every chunk, so that a gap is a real one.
_STEADY = {"logit_bias": {"260": 100}}
_STREAM_TOKENS = 1500
_POLL_S = 0.002


@dataclass
class Side:
    """Every method raises LoadError if a request fails, or gets too few tokens."""

    name: str
    url: str
    # `transformers serve` refuses ignore_eos, and ends a stream with its usage, and no [DONE].
    is_transformers: bool = False
    # The tokens that its chat template adds to a prompt's words.
    template_tokens: int = 0

    async def greet(self) -> None:
        """Finds out how to ask the server for an exact number of tokens, and warms it up."""
        words = 40
        async with open_session() as session:
            probe = await stream_chat(session, self.url, self.body(Prompts().messages(2), 2))
        self.is_transformers = probe.status == 422
        report = await self.run([Prompts().messages(words)], 8)
        self.template_tokens = (report.outcomes[0].prompt_tokens or words) - words

    def body(self, chat: Chat, tokens: int) -> dict[str, Any]:
        body = {"messages": chat, "max_tokens": tokens, "temperature": 0}
        if not self.is_transformers:
            return body | {"ignore_eos": True}
        # No token has this id. With null, it would still stop at the model's own end token.
        return body | {"generation_config": json.dumps({"eos_token_id": -1})}

    async def run(self, chats: Sequence[Chat], tokens: int) -> Report:
        """Sends all chats at once, on new connections: a peer may have closed the earlier ones."""
        async with open_session() as session:
            bodies = [self.body(chat, tokens) for chat in chats]
            report = await run_load(session, self.url, bodies, len(bodies))
        for each in report.failed if self.is_transformers else ():
            if each.error == "incomplete_stream" and each.finish_reason and each.output_tokens:
                each.error = None
        if report.failed:
            raise LoadError(f"{self.name}: {report.summary()}")
        if (counts := {each.output_tokens for each in report.outcomes}) != {tokens}:
            raise LoadError(f"{self.name} was asked for {tokens} tokens, and gave {counts}")
        return report

    async def tokens_per_s(self, chats: Sequence[Chat], tokens: int) -> Reading:
        report = await self.run(chats, tokens)
        return _reading(report.tokens_per_s, report)

    async def requests_per_s(self, chats: Sequence[Chat], tokens: int) -> Reading:
        report = await self.run(chats, tokens)
        return _reading(len(chats) / report.wall_s, report)

    async def first_token_s(self, chats: Sequence[Chat]) -> Reading:
        """The longest time to a first token.

        A token that has no text counts when its answer ends.
        """
        report = await self.run(chats, 1)
        return _reading(max(each.first_token_s or each.end_s for each in report.outcomes), report)

    async def first_token_beside_a_stream_s(self, chats: Sequence[Chat]) -> Reading:
        async with self._stream():
            return await self.first_token_s(chats)

    async def longest_gap_s(self, chats: Sequence[Chat]) -> Reading:
        """The longest gap in a running stream, while `chats` arrive and get their first tokens."""
        async with self._stream() as times_s:
            before = len(times_s) - 1
            report = await self.run(chats, 1)
        return _reading(max(b - a for a, b in itertools.pairwise(times_s[before:])), report)

    @asynccontextmanager
    async def _stream(self) -> AsyncIterator[list[float]]:
        """The times of a stream's chunks, from before the block until after it."""
        outcome, body = Outcome(), self.body(Prompts().messages(8), _STREAM_TOKENS) | _STEADY

        async def more_chunks(count: int) -> None:
            wanted = len(outcome.chunk_times_s) + count
            while len(outcome.chunk_times_s) < wanted:
                if stream.done():
                    why = outcome.error_message or "it had all its tokens"
                    raise LoadError(f"{self.name}'s stream ended too early: {why}")
                await asyncio.sleep(_POLL_S)

        async with open_session() as session:
            stream = asyncio.create_task(stream_chat(session, self.url, body, outcome=outcome))
            try:
                await more_chunks(8)
                yield outcome.chunk_times_s
                await more_chunks(1)
            finally:
                stream.cancel()

    async def latencies_s(self, arrivals: Sequence[tuple[float, Chat]], tokens: int) -> list[float]:
        """Sends each chat at its time, whether or not the earlier ones have been answered."""
        began = time.perf_counter()

        async def send(at_s: float, chat: Chat) -> float:
            await asyncio.sleep(began + at_s - time.perf_counter())
            await self.run([chat], tokens)
            return time.perf_counter() - began - at_s

        return await asyncio.gather(*(send(*arrival) for arrival in arrivals))


def _reading(figure: float, report: Report) -> Reading:
    return Reading(figure, sum(each.prompt_tokens or 0 for each in report.outcomes))
