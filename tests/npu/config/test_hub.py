import pytest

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
