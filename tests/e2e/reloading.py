"""A server whose conf file and model a test edits, and clients that tell its models apart."""

import asyncio
import json
import shutil
from contextlib import asynccontextmanager
from urllib.error import HTTPError

import pytest
import tomli_w
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save_file

from bench.checkpoints import builders
from supervisor.drill.server import Server
from tests.e2e.harness import chat, succeeds

QUESTION = chat("What is the weather?", tokens=24)
BASE = {"model.dtype": "float32", "engine.kv_cache_mb": 16, "supervisor.max_restarts": 1000}


def sibling(source, folder):
    """A model with other weights and another template, so a mix of the two is a third answer."""
    shutil.copytree(source, folder)
    for file in folder.glob("*.safetensors"):
        save_file({k: v.flip(0) for k, v in load_file(source / file.name).items()}, file)
    for file in (*folder.glob("chat_template.*"), folder / "tokenizer_config.json"):
        file.write_text(file.read_text().replace("a helpful assistant", "the keeper of a ship"))
    return folder


class Deployment:
    """`current` is a link to the model `a`, and `b` is its sibling."""

    def __init__(self, folder, build=builders.qwen2, settings=()):
        self.a = build(folder / "a")
        self.b = sibling(self.a, folder / "b")
        self.link, self.file = folder / "current", folder / "vigil.toml"
        self.point(self.a)
        self.settings = {"model.name": str(self.link), **BASE, **dict(settings)}
        self.edit({})

    def point(self, model):
        self.link.unlink(missing_ok=True)
        self.link.symlink_to(model)

    def edit(self, changes, *, keep=True):
        settings, tables = self.settings | changes, {}
        for key, value in settings.items():
            if value is not None:
                tables.setdefault(key.partition(".")[0], {})[key.partition(".")[2]] = value
        self.file.write_text(tomli_w.dumps(tables))
        self.settings = settings if keep else self.settings

    def serve(self, *overrides, **options):
        self.server = Server(*overrides, conf=str(self.file), **options)
        return self.server


def reload(server, **body):
    """A task whose result is the answer."""
    call = asyncio.to_thread(server.admin, "/admin/reload", body | {"wait": True})
    return asyncio.create_task(call)


async def refusal(reloading):
    with pytest.raises(HTTPError) as caught:
        await reloading
    error = json.load(caught.value)["error"]
    return caught.value.code, error["code"], error["message"]


def pids(server):
    return {name: actor["pid"] for name, actor in server.actors().items()}


def other_generation(server):
    reloading = server.admin("/admin/actors")["reload"]
    others = reloading["others"] if reloading else []
    return {actor["name"]: actor for other in others for actor in other["actors"]}


async def answer(session, server, body=QUESTION):
    outcome = await succeeds(session, server, body)
    return outcome.prompt_tokens, outcome.text


async def totals(session, server):
    async with session.get(f"{server.url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    samples = (s for family in families if family.type != "gauge" for s in family.samples)
    return {(s.name, *sorted(s.labels.items())): s.value for s in samples}


@asynccontextmanager
async def under_load(session, server, body=QUESTION, clients=3):
    """Yields the distinct answers in order. No request fails, /ready holds, and no total falls."""
    seen, over = [await answer(session, server, body)], False

    async def client():
        mine = 0
        for last in iter(lambda: [over], None):
            got = await answer(session, server, body)
            seen.extend([got] if got not in seen else [])
            assert seen.index(got) >= mine, "a client went back to the previous model"
            mine = seen.index(got)
            if last == [True]:
                return
            await asyncio.sleep(0.05)

    async def probe():
        before = {}
        while not over:
            async with session.get(f"{server.url}/ready") as response:
                assert response.status == 200, await response.text()
            now = await totals(session, server)
            assert {key for key in now if now[key] < before.get(key, 0)} == set()
            before |= now
            await asyncio.sleep(0.2)

    async with asyncio.TaskGroup() as tasks:
        for job in (probe, *[client] * clients):
            tasks.create_task(job())
        yield seen
        over = True
