"""Sends requests to a Vigil of our own, and records the outcome of each."""

import asyncio
import itertools
import random
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import aiohttp

from supervisor.drill.client import LoadError, Outcome, stream_chat
from supervisor.drill.prompts import Prompts, made_up_photo
from supervisor.drill.questions import Grade, Question
from supervisor.drill.server import Server

T = TypeVar("T")

# How the client says that a request has had no outcome, or more than one.
_NO_OUTCOME = ("timeout", "incomplete_stream", "bad_stream")
_POLL_S = 0.03
_RETRY_S = 0.1


@dataclass(eq=False)
class Call:
    """One request. Its outcome fills while it runs."""

    id: str
    question: Question
    tokens: int
    sent_at: float = field(default_factory=time.perf_counter)
    outcome: Outcome = field(default_factory=Outcome)
    grade: Grade = "right"
    task: asyncio.Task[None] = field(init=False)

    @property
    def ended_at(self) -> float:
        return self.sent_at + self.outcome.end_s

    @property
    def silent(self) -> bool:
        return self.outcome.error in _NO_OUTCOME

    async def end(self) -> Outcome:
        await asyncio.wait([self.task])
        if not self.task.cancelled():
            self.task.result()
        return self.outcome


class Traffic:
    """The drill's clients. A request with no outcome after `patience_s` has waited in silence."""

    def __init__(
        self,
        server: Server,
        session: aiohttp.ClientSession,
        tie: float,
        patience_s: float,
        name: str = "drill",
    ) -> None:
        self.server = server
        self.patience_s = patience_s
        # In the order of their ends, those that their clients cancelled included.
        self.ended: list[Call] = []
        self.in_flight: set[Call] = set()
        self._session = session
        self._tie = tie
        self._ids = (f"{name}-{number}" for number in itertools.count())
        self._prompts = Prompts()
        self._tokens_per_word = 1.0
        self._photo = made_up_photo()

    async def weigh_words(self) -> None:
        """Measures the tokens per word, which is 1 only in the usual vocabularies.

        Raises LoadError.
        """
        await self.learn(pair := [self.question(length, 1) for length in (2, 52)])
        short, long = (each.known.prompt_tokens or 0 for each in pair if each.known)
        self._tokens_per_word = max(1, (long - short) / 50)

    def question(self, length: int, tokens: int, *, image: bool = False) -> Question:
        """A question of about `length` tokens that no cache has seen, for an answer of `tokens`."""
        words = max(2, round(length / self._tokens_per_word))
        return Question(self._prompts.messages(words), tokens, self._photo if image else None)

    def ask(self, question: Question, tokens: int | None = None, /, **fields: object) -> Call:
        call = Call(next(self._ids), question, tokens or question.tokens)
        body = question.body(call.tokens) | fields
        stream = stream_chat(
            self._session, self.server.url, body, self.patience_s, call.outcome, call.id
        )

        async def run() -> None:
            await stream

        def record(_: object) -> None:
            stream.close()  # it may have been cancelled before it began
            call.outcome.end_s = time.perf_counter() - call.sent_at
            call.grade = question.grade(call.outcome, call.tokens, self._tie)
            self.in_flight.remove(call)
            self.ended.append(call)

        call.task = asyncio.create_task(run())
        call.task.add_done_callback(record)
        self.in_flight.add(call)
        return call

    async def learn(self, questions: Iterable[Question]) -> None:
        """Asks each question alone, and records its answer as the right one. Raises LoadError."""
        for question in questions:
            outcome = await self.ask(question, logprobs=True, top_logprobs=5).end()
            if outcome.error is not None:
                raise LoadError(f"a request failed before any fault: {outcome.error_message}")
            question.known = outcome

    @asynccontextmanager
    async def running(
        self, clients: Iterable[Sequence[Question]], *, retry: bool = False
    ) -> AsyncIterator[None]:
        """Each client asks its questions, one at a time. On leaving, their last requests end.

        With `retry`, a client sends a failed request again, unchanged, until it is answered. If
        that takes longer than `patience_s`, leaving raises LoadError.
        """
        done = False

        async def insist(question: Question, tokens: int) -> None:
            body, deadline = question.body(tokens), time.monotonic() + self.patience_s
            while (outcome := await self.ask(question, tokens, **body).end()).error is not None:
                if time.monotonic() > deadline:
                    raise LoadError(f"a client's retries never succeeded: {outcome.error_message}")
                await asyncio.sleep(_RETRY_S)

        async def client(questions: Sequence[Question]) -> None:
            while not done:
                question = random.choice(questions)
                tokens = random.randint(min(8, question.tokens), question.tokens)
                if retry:
                    await insist(question, tokens)
                elif (await self.ask(question, tokens).end()).error is not None:
                    await asyncio.sleep(_RETRY_S)

        tasks = [asyncio.create_task(client(questions)) for questions in clients]
        try:
            yield
            done = True
            await asyncio.gather(*tasks)
        finally:
            for task in (*tasks, *(call.task for call in self.in_flight)):
                task.cancel()

    async def actors(self) -> dict[str, dict[str, Any]]:
        return await asyncio.to_thread(self.server.actors)

    async def admin(self, path: str, body: dict[str, Any] | None = None) -> Any:
        return await asyncio.to_thread(self.server.admin, path, body)

    async def until(self, what: str, condition: Callable[[], T | None]) -> T:
        """Polls `condition` on a thread, and returns its first true value. Raises LoadError."""
        deadline = time.monotonic() + self.patience_s
        while not (value := await asyncio.to_thread(condition)):
            if time.monotonic() > deadline:
                raise LoadError(f"gave up waiting for {what}")
            await asyncio.sleep(_POLL_S)
        return value


def complaints(calls: Iterable[Call]) -> list[str]:
    """The problems among `calls` that no injected fault excuses."""
    found = []
    for call in calls:
        if call.silent:
            found.append(f"{call.id} was lost in silence: {call.outcome.error_message}")
        if call.grade == "wrong" and (known := call.question.known):
            found.append(f"{call.id} was answered {call.outcome.text!r}, and not {known.text!r}")
    return found
