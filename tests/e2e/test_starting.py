"""From the command line to a tree, or to one clear line."""

import asyncio
import hashlib
import os
import re
import shutil
import socket
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from safetensors.torch import load_file, save_file

from supervisor.drill.server import Server
from tests.conftest import TEXT_MODEL
from tests.e2e.harness import chat, healed, restarts, send, succeeds, until
from tests.published import write_config

COMMIT = "c0ffee" + "0" * 34


def run(*flags, env=None):
    command = [sys.executable, "-m", "supervisor", "--conf", "conf/epd.toml", *flags]
    environment = os.environ | (env or {})
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)


def test_check_prints_the_tree_and_the_settings():
    settings = ("--set", "decode.replicas=2", "--set", f"model.name={TEXT_MODEL}")
    result = run("--check", *settings, env={"PYTHONIOENCODING": "ascii"})
    tree, _, settings = result.stdout.partition("\n\n")
    assert result.returncode == 0
    assert "decode-1" in tree
    assert "encoder" not in tree
    assert tomllib.loads(settings)["decode"]["replicas"] == 2


def test_check_plans_for_cards_from_config_files_alone_and_serving_does_not(tmp_path):
    name = "qwen2.5-vl-72b-tp4"
    # Many layers, so that no host that runs these tests could hold it.
    huge = write_config(tmp_path / "huge", name, num_hidden_layers=8000)
    flags = ["--conf", f"conf/{name}.toml", "--set", f"model.name={write_config(tmp_path, name)}"]
    result = run(*flags, "--check")
    assert result.returncode == 0
    assert re.search(r"card 0, of 65,536 .*\n  encoder-0 .*\n  decode-0.rank-3 ", result.stdout)

    result = run(*flags, "--check", "--set", "memory.fraction=1.0")
    assert result.returncode == 2
    assert "card 3" in result.stdout
    assert "It fits with memory.fraction=0.92" in result.stderr

    assert "has no model.safetensors" in run(*flags).stderr
    (huge / "model.safetensors").touch()
    result = run(*flags, "--set", f"model.name={huge}")
    assert result.returncode == 2
    assert "the memory plan does not fit this host" in result.stderr


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("decode.replica=2", "decode.replicas"),
        ("model.processor.do_image_spliting=false", "do_image_splitting"),
        ("model.max_len=100000", "model.max_len"),
        ("encoder.replicas=0", "encoder.replicas"),
        ("decode.kv_cache_mb=0.01", "decode.kv_cache_mb"),
        ("decode.kv_cache_mb=900000000", "It fits with decode.kv_cache_mb="),
        ("transfer.capacity_mb=0.001", "transfer.capacity_mb"),
    ],
)
def test_a_bad_setting_is_one_line_and_status_2(setting, words):
    result = run("--set", setting)
    [line] = result.stderr.splitlines()
    assert result.returncode == 2
    assert words in line


def test_a_port_in_use_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("--set", f"api.port={taken.getsockname()[1]}")
    [line] = result.stderr.splitlines()
    assert result.returncode == 2
    assert "api.port" in line
    assert "in use" in line


def test_a_checkpoint_that_lacks_a_tensor_is_refused_without_a_restart_loop(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    tensors = load_file(tiny_model / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    with Server(f"model.name={folder}", wait=False) as server:
        assert server.process.wait(120) == 2
    assert "cannot start: the checkpoint has no tensor lm_head" in server.log().splitlines()[-1]
    assert "Traceback" not in server.log()
    assert "restart" not in server.log()


@pytest.fixture
async def hub(tiny_model, tmp_path):
    """A hub on loopback with one model, whose weights come only once `open` is set."""
    files = {file.name: file.read_bytes() for file in tiny_model.iterdir()}
    files |= {"onnx/model.onnx": b"not needed", "pytorch_model.bin": b"not needed"}
    state = SimpleNamespace(open=asyncio.Event(), calls=[])

    async def serve(request):
        state.calls.append((request.method, request.path))
        if "/test/tiny" not in request.path:
            return web.Response(status=404, headers={"X-Error-Code": "RepoNotFound"})
        if "/absent" in request.path:
            return web.Response(status=404, headers={"X-Error-Code": "RevisionNotFound"})
        if "/tree/" in request.path:
            entries = ({"path": name, "size": len(data)} for name, data in files.items())
            return web.json_response([{"type": "file", "oid": "0", **each} for each in entries])
        if request.path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            return web.json_response({"id": "test/tiny", "sha": COMMIT, "siblings": siblings})
        name = request.path.split("/", 5)[5]
        if request.method == "GET" and name == "model.safetensors":
            await state.open.wait()
        etag = hashlib.sha256(files[name]).hexdigest()
        return web.Response(body=files[name], headers={"X-Repo-Commit": COMMIT, "ETag": etag})

    app = web.Application()
    app.router.add_get("/{path:.*}", serve)
    async with TestServer(app, host="127.0.0.1") as server:
        endpoint = str(server.make_url("")).rstrip("/")
        state.env = {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        yield state
        state.open.set()


async def test_weights_are_fetched_once_while_the_api_is_up_and_never_again(hub, session):
    weights = ("GET", f"/test/tiny/resolve/{COMMIT}/model.safetensors")
    tagged = ("model.name=test/tiny", "model.revision=v2")
    with Server(*tagged, env=hub.env, wait=False) as server:
        await until(lambda: weights in hub.calls)
        early = send(session, server, chat())
        for path, status in (("/health", 200), ("/v1/models", 200), ("/ready", 503)):
            async with session.get(server.url + path) as response:
                assert response.status == status
        assert "still loading" in (await early).error_message

        hub.open.set()
        await asyncio.to_thread(server.wait_ready)
        assert "model.safetensors: 100%" in server.log()
        assert hub.calls.count(weights) == 1
        model = server.admin("/admin/model")
        assert (model["name"], model["revision"]) == ("test/tiny", COMMIT)
        assert ("GET", "/api/models/test/tiny/revision/v2") in hub.calls
        assert not [path for _, path in hub.calls if path.endswith((".onnx", ".bin"))]

        hub.calls.clear()
        before = restarts(server)
        for name in ("api-0", "encoder-0", "decode-0"):
            os.kill(server.actors()[name]["pid"], 9)
        await healed(server, before, "api-0", "encoder-0", "decode-0")
        await succeeds(session, server)
    flags = ("--check", "--set", "model.name=test/tiny", "--revision")
    result = await asyncio.to_thread(run, *flags, "v2", env=hub.env)
    assert (result.returncode, hub.calls) == (0, [])
    assert f"has the fingerprint {model['fingerprint']}" in result.stdout
    result = await asyncio.to_thread(run, *flags, "absent", env=hub.env)
    assert "model.revision: test/tiny has no branch, tag or commit absent" in result.stderr


async def test_a_download_that_stands_still_names_the_limit(hub):
    settings = ("model.name=test/tiny", "supervisor.download_timeout_s=1")
    with Server(*settings, env=hub.env, wait=False) as server:
        assert await asyncio.to_thread(server.process.wait, 120) == 2
    assert "supervisor.download_timeout_s" in server.log().splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "words"), [("test/absent", "no such model"), ("./absent", "no folder ./absent")]
)
async def test_a_missing_model_is_one_line(hub, name, words):
    result = await asyncio.to_thread(run, "--set", f"model.name={name}", env=hub.env)
    [line] = result.stderr.splitlines()
    assert result.returncode == 2
    assert words in line
