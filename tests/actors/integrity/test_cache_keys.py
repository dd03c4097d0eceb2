"""No cache gives one model what another has computed."""

from itertools import combinations
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from msgspec.structs import replace
from PIL import Image

from actors.args import EncoderArgs, EngineArgs
from actors.encoder.actor import Encoder
from actors.engine_core.actor import EngineCore
from actors.messages import ImageFile, Measure
from conf.schema import EngineConf
from npu.config.spec import read_spec
from npu.weights.digest import Content, Stamp
from tests.actors.encoder.test_images import saved
from tests.actors.engine_core.simulation import request
from tests.published import write_config


def first_block(model):
    scheduler = EngineCore(
        MagicMock(spawn=lambda task: task.close()), EngineArgs(model, EngineConf(), True, 8, 16)
    )._scheduler
    sequence = scheduler.add(request(0, [1] * 20))
    scheduler.admit()
    return sequence.hashes[0]


def image_digest(model):
    encoder = Encoder(MagicMock(), EncoderArgs(model))
    encoder._runner = SimpleNamespace(layout=lambda *_: None)
    file = ImageFile(saved(Image.new("RGB", (8, 8)), "PNG"))
    return encoder._lay_out(Measure("1", 1, [file])).images[0][0]


@pytest.mark.parametrize("name_of", [first_block, image_digest])
async def test_a_name_follows_the_models_content_and_not_its_place(tmp_path, name_of):
    def weights(digest, inode=1):
        return {"model.safetensors": Content(digest, Stamp(inode, 1, 1, 1))}

    model = replace(read_spec(write_config(tmp_path, "qwen2.5-vl-7b-epd")), weights=weights("a"))
    others = [{"weights": weights("b")}, {"dtype": "float32"}, {"quantize_at_load": "int8"}]
    names = [name_of(replace(model, **change)) for change in ({}, *others)]

    assert all(one != other for one, other in combinations(names, 2))
    assert name_of(replace(model, weights=weights("a", inode=2))) == names[0]
