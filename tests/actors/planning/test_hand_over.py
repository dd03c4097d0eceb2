import pytest
from msgspec.structs import replace

from actors.planning.devices import MB
from actors.planning.hand_over import HandOver
from conf.schema import Conf, DecodeConf, ModelConf, PrefillConf
from npu.config.spec import read_spec
from tests.published import write_config


@pytest.mark.parametrize(
    ("name", "sizes", "room_mb", "expected"),
    [
        ("qwen2.5-vl-7b-epd", (1, 1), None, (128 * MB, 292, 15)),
        ("qwen2.5-vl-72b-tp4", (4, 4), None, (512 * MB, 204, 21)),
        ("qwen2.5-vl-72b-tp4", (2, 8), None, (1024 * MB, 409, 11)),
        ("qwen2.5-vl-72b-tp4", (1, 1), None, (128 * MB, 51, 65)),
        ("qwen2.5-vl-72b-tp4", (4, 4), 40, (40 * MB, 32, 128)),
        ("qwen2.5-vl-72b-tp4", (0, 4), None, (128 * MB, 51, 2)),
    ],
)
def test_chunks_and_room_follow_the_model_and_the_ranks(tmp_path, name, sizes, room_mb, expected):
    model = replace(read_spec(write_config(tmp_path, name)), device="npu")
    prefill = PrefillConf(replicas=min(sizes[0], 1), tensor_parallel=sizes[0] or 1)
    conf = Conf(ModelConf("m"), prefill=prefill, decode=DecodeConf(tensor_parallel=sizes[1]))
    assert HandOver.of(conf, model, room_mb and room_mb * MB) == expected
