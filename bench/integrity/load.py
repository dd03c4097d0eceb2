"""A server with the clients that keep it busy during a measurement."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from supervisor.drill.client import open_session
from supervisor.drill.faults import roles_of
from supervisor.drill.questions import TIE_16_BIT, Question
from supervisor.drill.server import Server
from supervisor.drill.traffic import Traffic

_CLIENTS = 8
_PATIENCE_S = 600.0


@asynccontextmanager
async def served(settings: Sequence[str]) -> AsyncIterator[tuple[Traffic, list[list[Question]]]]:
    """Yields the traffic, and each client's questions. Raises ServerError or LoadError."""
    with Server(*settings) as server:
        async with open_session() as session:
            traffic = Traffic(server, session, TIE_16_BIT, _PATIENCE_S)
            questions = [traffic.question(words, 32) for words in (24, 48, 96, 192)]
            if "encoder" in roles_of(await traffic.actors()):
                questions.append(traffic.question(24, 32, image=True))
            await traffic.learn(questions)
            yield traffic, [questions] * _CLIENTS


async def check_counters(traffic: Traffic, counter: str) -> dict[str, int]:
    """By replica."""
    counters = {name: actor["counters"] for name, actor in (await traffic.actors()).items()}
    return {name: each[counter] for name, each in counters.items() if counter in each}
