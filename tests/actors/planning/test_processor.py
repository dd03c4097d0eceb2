import shutil

import pytest

from actors.planning.processor import why_unusable
from conf.loader import load
from npu.config import hub
from npu.config.spec import ModelError, read_spec
from tests.conftest import TEXT_MODEL, VISION_MODEL
from tests.published import write_config

ONE_TILE, QWEN = "conf/epd-one-tile.toml", "conf/qwen2.5-vl-7b-epd.toml"


@pytest.fixture
def smolvlm(tmp_path):
    ignore = shutil.ignore_patterns("*.safetensors", "onnx")
    return shutil.copytree(hub.locate(VISION_MODEL), tmp_path / "copy", ignore=ignore)


@pytest.fixture
def qwen(tmp_path):
    return write_config(tmp_path, "qwen2.5-vl-7b-epd")


def resolution(file, name, *overrides):
    model = load(file, [f"model.name={name}", *overrides], why_unusable).model
    vision = read_spec(hub.locate(model.name, for_plan=True), processor=model.processor).vision
    return vision and vision.resolution


@pytest.mark.parametrize(("file", "edge"), [("conf/epd.toml", 2048), (ONE_TILE, 512)])
def test_a_hub_id_and_a_folder_are_preprocessed_alike(smolvlm, file, edge, caplog):
    assert resolution(file, VISION_MODEL) == resolution(file, smolvlm)
    assert resolution(file, smolvlm).longest_edge == edge
    assert not caplog.text


def test_the_table_stays_where_the_files_own_model_was_never_downloaded(qwen):
    assert resolution(QWEN, qwen).max_pixels == 3211264


def test_another_kind_of_model_drops_the_table_and_says_why(smolvlm, qwen, caplog):
    assert resolution(ONE_TILE, qwen) == read_spec(qwen).vision.resolution
    assert resolution(ONE_TILE, TEXT_MODEL) is None
    assert resolution(QWEN, smolvlm, "model.processor.size.longest_edge=1024").longest_edge == 1024
    assert caplog.text.count("dropped [model.processor]") == 3
    assert "takes no images" in caplog.text


@pytest.mark.parametrize(
    ("model", "line", "words"),
    [
        ("smolvlm", "size.longest_egde = 512", "nearest: model.processor.size.longest_edge"),
        ("smolvlm", 'do_image_splitting = "no"', "do_image_splitting: Expected `bool`"),
        ("qwen", "max_pixel = 1003520", "nearest: model.processor.max_pixels"),
        ("qwen", "max_pixels = 1280", "max_pixels is 1280"),
    ],
)
def test_a_mistake_in_the_table_is_refused_and_not_dropped(request, tmp_path, model, line, words):
    (file := tmp_path / "mine.toml").write_text(f'[model]\nname = "a/b"\n[model.processor]\n{line}')
    with pytest.raises(ModelError, match=words):
        resolution(str(file), request.getfixturevalue(model))


def test_low_detail_is_one_tile_or_a_small_area_and_never_more_than_the_servers(smolvlm, qwen):
    assert resolution("conf/epd.toml", smolvlm).low_detail() == resolution(ONE_TILE, smolvlm)
    assert resolution(QWEN, qwen).low_detail().grid(1240, 1754) == (21, 15)
    for small in (
        resolution(QWEN, qwen, "model.processor.max_pixels=50000"),
        resolution(ONE_TILE, smolvlm, "model.processor.size.longest_edge=256"),
    ):
        assert small.low_detail() == small
