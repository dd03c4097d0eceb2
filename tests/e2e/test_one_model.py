"""A tree serves the model that it started with, or says why it cannot."""

import asyncio
import os
import shutil

from safetensors.torch import load_file, save_file

from bench.checkpoints import builders
from supervisor.drill.server import Server
from tests.e2e.harness import chat, endless, healed, restarts, send, succeeds, until


async def get(session, server, path):
    async with session.get(server.url + path) as response:
        return response.status, await response.text()


async def refusal(session, server, words):
    """Waits until /ready says `words`."""
    async with asyncio.timeout(60):
        while words not in (answer := await get(session, server, "/ready"))[1]:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    assert answer[0] == 503


async def test_a_tree_outlasts_a_moved_link_and_overwritten_files(tmp_path, session):
    # A long context, or the endless stream could end before its keeper is killed.
    v1 = builders.qwen2(tmp_path / "v1", max_position_embeddings=65536)
    v2, backup = (shutil.copytree(v1, tmp_path / name) for name in ("v2", "backup"))
    for file in v2.glob("*.safetensors"):
        tensors = load_file(v1 / file.name)
        save_file({name: tensor.flip(0) for name, tensor in tensors.items()}, file)
    shard = min(file.name for file in v1.glob("*.safetensors"))
    (current := tmp_path / "current").symlink_to("v1")

    async def answer():
        return (await succeeds(session, server, chat("What is the weather?", tokens=12))).text

    with Server(f"model.name={current}", "supervisor.max_restarts=1000") as server:
        expected, model = await answer(), server.admin("/admin/model")
        assert model == {
            "name": str(current),
            "revision": None,
            "fingerprint": model["fingerprint"],
        }
        assert f"has the fingerprint {model['fingerprint']}" in server.log()
        assert "stop tokens: 402 '<|im_end|>'" in server.log()
        assert server.admin("/status.json")["model"] == model

        current.unlink()
        current.symlink_to("v2")
        before = restarts(server)
        os.kill(server.actors()["decode-0"]["pid"], 9)
        await healed(server, before, "decode-0")
        assert await answer() == expected

        stream = send(session, server, endless())
        await until(lambda: server.actors()["decode-0"]["counters"].get("steps", 0) > 30)
        shutil.copyfile(v2 / shard, v1 / shard)
        changed = f"{v1 / shard} has changed"
        assert await answer() == expected  # the keeper has its own copy
        os.kill(server.actors()["keeper-0"]["pid"], 9)
        assert (await stream).error == "actor_crashed"
        await refusal(session, server, f"cannot start: {changed}")
        assert changed in (await send(session, server, chat())).error_message

        builders.edit_json(v1 / "tokenizer_config.json", chat_template="{{ messages }}")
        os.kill(server.actors()["api-0"]["pid"], 9)
        await until(lambda: restarts(server)["api-0"])
        await refusal(
            session, server, f"api-0 cannot start: {v1}/tokenizer_config.json has changed"
        )
        assert (await get(session, server, "/health"))[0] == 200

        for name in (shard, "tokenizer_config.json"):
            shutil.copyfile(backup / name, v1 / name)
        await asyncio.to_thread(server.wait_ready)
        assert await answer() == expected
        assert server.admin("/admin/model") == model
