"""Real servers that many tests share. A test that harms one waits until it has healed."""

import pytest

from bench.client import open_session
from bench.server import Server
from tests.conftest import TEXT_MODEL

STRIKABLE = ("admin.faults=true", "supervisor.max_restarts=1000")


@pytest.fixture(scope="session")
def vision_server():
    """The default tree and model."""
    with Server(*STRIKABLE) as server:
        yield server


@pytest.fixture(scope="session")
def text_server():
    with Server(f"model.name={TEXT_MODEL}", *STRIKABLE) as server:
        yield server


@pytest.fixture(scope="session")
def tiny(tiny_model):
    """Makes a server of the tiny model, which finds hangs sooner than by default."""

    def make(*overrides, **options):
        return Server(
            f"model.name={tiny_model}",
            "model.processor.size.longest_edge=512",
            "supervisor.heartbeat_timeout_s=1",
            "supervisor.stall_timeout_s=1.5",
            *STRIKABLE,
            *overrides,
            **options,
        )

    return make


@pytest.fixture(scope="session")
def tiny_server(tiny):
    with tiny() as server:
        yield server


@pytest.fixture
async def session():
    async with open_session() as session:
        yield session
