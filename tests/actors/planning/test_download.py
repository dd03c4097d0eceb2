import shutil

import pytest

from actors.planning import download
from actors.planning.download import ModelProvision, provide
from actors.topology import build_tree
from conf.schema import Conf, ModelConf
from npu.config import hub
from npu.config.spec import read_spec
from supervisor.runtime.actor import CannotStart
from supervisor.runtime.clock import AwakeClock
from supervisor.tree.spec import actors


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


async def on_the_host(wanted):
    return await provide(wanted.welcome.args, AwakeClock())


def hub_with(monkeypatch, folder):
    monkeypatch.setattr(hub, "locate", lambda name: folder)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
async def test_a_folder_with_another_model_is_refused_by_the_file(folder, file):
    wanted = ModelProvision(Conf(ModelConf(str(folder))), folder)
    await on_the_host(wanted)
    data = (folder / file).read_bytes()
    (folder / file).write_bytes(data[: len(data) // 2] + bytes(len(data) - len(data) // 2))
    with pytest.raises(CannotStart, match=f"its model {folder} is not the supervisor's: {file} is"):
        await on_the_host(wanted)


async def test_a_folder_that_the_host_lacks_is_one_line(folder):
    wanted = ModelProvision(Conf(ModelConf(str(folder))), folder)
    shutil.rmtree(folder)
    with pytest.raises(CannotStart, match=f"^model.name: there is no folder {folder}$"):
        await on_the_host(wanted)


async def test_another_revision_from_the_hub_is_refused(folder, tmp_path, monkeypatch):
    wanted = ModelProvision(Conf(ModelConf("org/tiny")), tmp_path / "abc123")
    hub_with(monkeypatch, folder)
    with pytest.raises(CannotStart, match=r"org/tiny .* the revision is model here, not abc123"):
        await on_the_host(wanted)


async def test_a_host_fetches_the_weights_and_its_actors_get_its_folder_and_its_threads(
    folder, tmp_path, monkeypatch
):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.delenv("MKL_NUM_THREADS")
    conf = Conf(ModelConf("org/tiny"))
    wanted = ModelProvision(conf, folder)
    [spec] = (s for s in actors(build_tree(conf, read_spec(folder))) if s.role == "decode")

    weights = "model.safetensors"
    there = shutil.copytree(folder, tmp_path / "cache" / "model", ignore=lambda *_: [weights])
    hub_with(monkeypatch, there)
    monkeypatch.setattr(hub, "fetch_weights", lambda _, to, __: shutil.copy(folder / weights, to))
    monkeypatch.setattr(download, "worker_env", lambda: {"OMP_NUM_THREADS": "192"})
    adapted = wanted.adapt(spec, await on_the_host(wanted))

    assert hub.missing_weights(there) == []
    assert adapted.args.model.folder == str(there)
    variables = dict(adapted.environment.variables)
    assert (variables["OMP_NUM_THREADS"], variables["HF_HUB_OFFLINE"]) == ("192", "1")
