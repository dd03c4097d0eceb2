from unittest.mock import Mock

import pytest
from huggingface_hub import errors

from npu.config import hub

FILES = ["generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]


@pytest.mark.parametrize("lacking", [None, "preprocessor_config.json", "chat_template.json"])
def test_the_hub_is_asked_for_what_another_program_did_not_cache(tmp_path, monkeypatch, lacking):
    (config := tmp_path / "config.json").write_text('{"vision_config": {}}')
    for name in {*FILES, "preprocessor_config.json", "chat_template.json"} - {lacking}:
        (tmp_path / name).touch()
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_, **__: str(config))
    monkeypatch.setattr(hub, "snapshot_download", lambda *_, **__: tmp_path / "fetched")
    assert hub.locate("test/tiny") == (tmp_path / "fetched" if lacking else tmp_path)


@pytest.mark.parametrize(
    ("published", "expected"),
    [
        (["model.safetensors", "model.safetensors.index.json", "a.safetensors"], 1),
        (["model.safetensors.index.json", "a.safetensors", "pytorch_model.bin"], 2),
        (["pytorch_model.bin"], 1),
    ],
)
def test_only_the_weights_that_transformers_prefers_are_fetched(
    tmp_path, monkeypatch, published, expected
):
    def download(name, file, **_):
        if file not in published:
            raise errors.RemoteEntryNotFoundError(file, response=Mock(headers={}))
        (tmp_path / file).write_text('{"weight_map": {"a": "a.safetensors"}}')

    monkeypatch.setattr(hub, "hf_hub_download", download)
    hub.fetch_weights("test/tiny", tmp_path, lambda: None)
    assert {file.name for file in tmp_path.iterdir()} == set(published[:expected])


@pytest.mark.parametrize(
    ("name", "revision", "on_hub", "asks", "fetches"),
    [
        ("test/tiny", None, "new", 1, 1),
        ("test/tiny", "branch", "new", 1, 1),
        ("test/tiny", None, "old", 1, 0),
        ("test/tiny", None, TimeoutError("timed out"), 1, 0),
        ("test/tiny", "old", "new", 0, 0),
        ("/models/tiny", None, "new", 0, 0),
    ],
)
def test_a_branch_is_followed_if_the_hub_says_that_it_has_moved(
    monkeypatch, caplog, name, revision, on_hub, asks, fetches
):
    is_down = isinstance(on_hub, Exception)
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(
        hub, "model_info", ask := Mock(side_effect=[on_hub if is_down else Mock(sha=on_hub)])
    )
    monkeypatch.setattr(hub, "snapshot_download", fetch := Mock())
    hub.follow_branch(name, revision, "old")
    assert (ask.call_count, fetch.call_count) == (asks, fetches)
    assert all(call.kwargs["revision"] == revision for call in fetch.call_args_list)
    assert ("timed out" in caplog.text) == is_down
