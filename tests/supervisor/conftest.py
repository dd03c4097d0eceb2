import pytest
import uvloop

from supervisor.process import linux
from tests.supervisor.harness import Tree


def pytest_asyncio_loop_factories(config, item):
    """The loop that the server runs on, whose transports differ from asyncio's."""
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
async def tree(tmp_path):
    tree = Tree(tmp_path)
    try:
        yield tree
        await tree.close()
    finally:
        # Or else this process would adopt, and never reap, the orphans of later tests.
        linux._prctl(linux._PR_SET_CHILD_SUBREAPER, 0)


@pytest.fixture(autouse=True)
def _patience_for_stacks(monkeypatch):
    """On a loaded machine, an actor may get no CPU in the time that it has to dump them."""
    monkeypatch.setattr("supervisor.process.local_process._STACKS_S", 30)
