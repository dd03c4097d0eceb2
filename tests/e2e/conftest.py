"""Real servers that many tests share. A test that harms one waits until it has healed."""

import json

import pytest

from supervisor.drill.client import open_session
from supervisor.drill.server import ONE_TILE, Server
from tests.conftest import TEXT_MODEL
from tests.e2e.api_harness import KEY, ORIGIN

STRIKABLE = ("admin.faults=true", "supervisor.max_restarts=1000")


@pytest.fixture(scope="session")
def vision_server():
    """The default tree and model, at one tile an image."""
    with Server(*STRIKABLE, conf=ONE_TILE) as server:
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


@pytest.fixture(scope="session")
def guarded_server(tiny, tiny_model, tmp_path_factory):
    """The tiny model behind a key, with defaults of its own, little room and no prefix cache."""
    folder = tmp_path_factory.mktemp("guarded-model")
    for file in tiny_model.iterdir():
        (folder / file.name).symlink_to(file)
    defaults = json.loads((file := folder / "generation_config.json").read_text())
    file.unlink()
    file.write_text(json.dumps(defaults | {"top_k": 1, "max_new_tokens": 7}))
    with tiny(
        f"model.name={folder}",
        'model.served_name=["org/tiny", "alias"]',
        "model.processor.size.longest_edge=1024",
        f"api.cors_origins={ORIGIN}",
        "api.allowed_media_hosts=127.0.0.1",
        "api.max_queue=32",
        "engine.prefix_cache=false",
        "decode.kv_cache_mb=0.25",
        "prefill.heartbeat_timeout_s=600",
        "prefill.stall_timeout_s=600",
        "router.on_failure=resume",
        env={"VLLM_API_KEY": KEY},
    ) as server:
        yield server
