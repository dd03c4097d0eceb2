import asyncio
import shutil
import threading

import pytest

from actors.planning import download
from actors.planning.devices import model_for
from actors.planning.download import ModelProvision, pin_weights, provide
from actors.topology import build_tree
from conf.schema import Conf, ModelConf
from npu.config import hub
from npu.config.spec import ModelError
from npu.weights.digest import read_weights
from npu.weights.loader import Checkpoint
from supervisor.runtime.actor import CannotStart
from supervisor.runtime.clock import AwakeClock
from supervisor.tree.spec import actors
from tests.e2e.harness import until


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


async def on_the_host(wanted):
    return await provide(wanted.welcome.args, AwakeClock())


async def pinned(name, folder):
    conf = Conf(ModelConf(str(name), device="cpu"))
    model = model_for(conf, folder)
    await pin_weights(model, AwakeClock(), 60)
    return conf, model


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
async def test_a_folder_with_another_model_is_refused_by_the_file(folder, file):
    wanted = ModelProvision(*await pinned(folder, folder))
    await on_the_host(wanted)
    if file == "config.json":
        (folder / file).write_text("{}")
    else:
        flip_a_bit(folder / file)
    with pytest.raises(CannotStart, match=f"its model {folder} is not the supervisor's: {file} is"):
        await on_the_host(wanted)


async def test_a_folder_that_the_host_lacks_is_one_line(folder):
    wanted = ModelProvision(*await pinned(folder, folder))
    shutil.rmtree(folder)
    with pytest.raises(CannotStart, match=f"^model.name: there is no folder {folder}$"):
        await on_the_host(wanted)


@pytest.mark.parametrize("damaged", [False, True])
async def test_a_host_fetches_the_same_commit_and_its_actors_get_its_folder_and_its_threads(
    tiny_model, tmp_path, monkeypatch, damaged
):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.delenv("MKL_NUM_THREADS")
    folder = shutil.copytree(tiny_model, tmp_path / "snapshots" / "abc123")
    conf, model = await pinned("org/tiny", folder)
    wanted = ModelProvision(conf, model)
    [spec] = (s for s in actors(build_tree(conf, model)) if s.role == "decode")

    weights = "model.safetensors"
    there = shutil.copytree(folder, tmp_path / "cache" / "model", ignore=lambda *_: [weights])
    if damaged:
        flip_a_bit(folder / weights)
    monkeypatch.setattr(hub, "locate", lambda *asked: {("org/tiny", "abc123"): there}[asked])
    monkeypatch.setattr(hub, "fetch_weights", lambda _, to, __: shutil.copy(folder / weights, to))
    monkeypatch.setattr(download, "worker_env", lambda: {"OMP_NUM_THREADS": "192"})
    adapted = wanted.adapt(spec, await on_the_host(wanted))

    assert adapted.args.model.folder == str(there)
    variables = dict(adapted.environment.variables)
    assert (variables["OMP_NUM_THREADS"], variables["HF_HUB_OFFLINE"]) == ("192", "1")
    if damaged:
        with pytest.raises(ModelError, match=f"{there / weights} has changed"):
            Checkpoint(adapted.args.model, len)
    else:
        ticks = []
        Checkpoint(adapted.args.model, ticks.append)
        assert ticks == []  # it has the host's own stamps, and reads nothing


async def test_a_disk_that_stands_still_is_named(folder, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(download, "read_weights", lambda *_: release.wait())
    model = model_for(Conf(ModelConf(str(folder), device="cpu")), folder)
    with pytest.raises(ModelError, match=r"reading of .*model\.safetensors made no progress"):
        await pin_weights(model, AwakeClock(), 0.1)
    release.set()


async def test_a_long_read_reports_its_bytes_before_any_file_is_done(folder, monkeypatch, caplog):
    said, release = "0.5 GB so far, and 0 of 1 files", threading.Event()

    def half_read(path, tick):
        for _ in range(128):
            tick()
        release.wait(30)
        return read_weights(path, lambda: None)

    caplog.set_level("INFO")
    monkeypatch.setattr(download, "_REPORT_INTERVAL_S", 0.01)
    monkeypatch.setattr(download, "read_weights", half_read)
    pinning = asyncio.create_task(pinned(folder, folder))
    await until(lambda: said in caplog.text)
    release.set()
    await pinning


async def test_a_bus_error_is_explained_by_the_file_that_changed(folder):
    _, model = await pinned(folder, folder)
    assert await download.explain_crash(model, "killed by SIGBUS") == "killed by SIGBUS"
    (folder / "model.safetensors").write_bytes(b"")
    assert f"{folder}/model.safetensors has changed" in await download.explain_crash(
        model, "killed by SIGBUS"
    )
    assert await download.explain_crash(model, "killed by SIGKILL") == "killed by SIGKILL"
