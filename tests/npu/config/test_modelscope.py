"""ModelScope's own client, against a stand-in for its site on loopback."""

import asyncio
import hashlib
import json
import sys
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from npu.config import hub
from npu.config.config_file import ModelError

NAME = "test/tiny-0.5"
SHARDS = {"model-1.safetensors": b"1" * 300_000, "model-2.safetensors": b"2" * 1000}
SMALL = {
    "config.json": b"{}",
    "generation_config.json": b"{}",
    "tokenizer.json": b"{}",
    "tokenizer_config.json": b"{}",
    "model.safetensors.index.json": json.dumps({"weight_map": {s: s for s in SHARDS}}).encode(),
}
UNUSED = {"pytorch_model.bin": b"no", "onnx/config.json": b"no", "../config.json": b"no"}


@pytest.fixture
async def site(tmp_path, monkeypatch):
    client = pytest.importorskip("modelscope_hub.config")
    state = SimpleNamespace(files=SMALL | SHARDS | UNUSED, sent=[], corrupt=None, status=200)

    async def serve(request):
        state.sent.append(path := request.query.get("FilePath"))
        if f"/{NAME}/" not in request.path or request.query["Revision"] not in ("master", "v/1"):
            return web.json_response({"Message": "not found"}, status=404)
        if path is not None:
            data = state.files[path]
            return web.Response(body=bytes(len(data)) if path == state.corrupt else data)
        listed = [
            {"Path": name, "Size": len(data), "Sha256": hashlib.sha256(data).hexdigest()}
            for name, data in state.files.items()
        ]
        return web.json_response({"Code": 200, "Data": {"Files": listed}}, status=state.status)

    app = web.Application()
    app.router.add_get("/{path:.*}", serve)
    async with TestServer(app, host="127.0.0.1") as server:
        monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", str(server.make_url("")))
        monkeypatch.setenv("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
        monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path))
        monkeypatch.setenv("MODELSCOPE_HOME", str(tmp_path / "home"))
        monkeypatch.setattr(client, "_default_config", None)  # it keeps the first endpoint
        monkeypatch.setattr("modelscope_hub._download.DOWNLOAD_INTEGRITY_RETRY_BACKOFF", 0)
        yield state


async def locate(name=NAME, revision=None):
    return await asyncio.to_thread(hub.locate, name, revision)


async def fetch_weights(folder, progress=lambda: None):
    await asyncio.to_thread(hub.fetch_weights, NAME, folder, progress)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.rglob("*")}


@pytest.mark.parametrize("revision", [None, "v/1"])
async def test_small_files_come_first_then_the_weights_and_then_nothing(site, revision, capsys):
    folder = await locate(revision=revision)
    assert (contents(folder), capsys.readouterr().err) == (SMALL, "")

    ticks = []
    await fetch_weights(folder, lambda: ticks.append(hub.missing_weights(folder)))
    assert contents(folder) == SMALL | SHARDS
    assert list(SHARDS) in ticks  # progress is told before the first file is whole
    assert sorted(filter(None, site.sent)) == sorted(SMALL | SHARDS)

    site.sent.clear()
    assert (await locate(revision=revision), site.sent) == (folder, [])


async def test_the_cache_is_the_one_that_modelscopes_client_keeps(site):
    from modelscope_hub import HubApi

    del site.files["../config.json"]
    theirs = await asyncio.to_thread(HubApi().download_repo, NAME, "model")
    site.sent.clear()
    assert (await locate(), site.sent) == (theirs, [])


async def test_a_file_that_arrives_damaged_is_not_kept(site):
    folder, site.corrupt = await locate(), "model-2.safetensors"
    with pytest.raises(ModelError, match=r"cannot fetch model-2\.safetensors of test/tiny"):
        await fetch_weights(folder)
    assert hub.missing_weights(folder) == ["model-2.safetensors"]


async def test_files_of_two_commits_are_never_mixed(site):
    folder = await locate()
    (folder / "model-1.safetensors").write_bytes(b"0" * 300_000)  # from an interrupted start
    site.files["tokenizer.json"] = b"[]"
    with pytest.raises(ModelError, match="changed on ModelScope"):
        await fetch_weights(folder)

    await fetch_weights(await locate())
    assert contents(folder) == SMALL | SHARDS | {"tokenizer.json": b"[]"}


async def test_a_model_with_no_generation_config_is_served_while_the_site_fails(site):
    del site.files["generation_config.json"]
    await fetch_weights(folder := await locate())
    site.status = 400
    assert await locate() == folder


@pytest.mark.parametrize(
    ("name", "revision", "words"),
    [
        ("test/absent", None, "ModelScope has no such model .*MODELSCOPE_API_TOKEN"),
        (NAME, "absent", "no such model at model.revision absent"),
        (NAME, "..", "not a branch"),
        ("tiny", None, "neither a folder nor a ModelScope id"),
    ],
)
async def test_a_model_that_is_not_there_is_one_line(site, name, revision, words):
    with pytest.raises(ModelError, match=words):
        await locate(name, revision)


async def test_a_modelslim_checkpoint_s_own_weights_are_fetched_and_not_its_source_s(site):
    shard = "quant_model_weights-00001-of-00001.safetensors"
    index = json.dumps({"weight_map": {"a": shard}}).encode()
    site.files |= {"quant_model_description.json": b"{}", shard: b"weights"}
    site.files["quant_model_weights.safetensors.index.json"] = index
    await fetch_weights(folder := await locate())
    assert contents(folder)[shard] == b"weights" and not hub.missing_weights(folder)
    assert not SHARDS.keys() & site.sent


def test_without_the_extra_only_an_older_clients_cache_serves(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "1")
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path))
    monkeypatch.setitem(sys.modules, "modelscope_hub", None)
    with pytest.raises(ModelError, match=r"pip install 'vigil-serve\[modelscope\]'"):
        hub.locate(NAME)
    (cached := tmp_path / "models/test/tiny-0___5").mkdir(parents=True)
    for name, data in (SMALL | SHARDS).items():
        (cached / name).write_bytes(data)
    assert hub.locate(NAME) == cached
