import pytest

from actors.planning import devices as placement
from actors.planning.devices import model_for
from actors.planning.fit import require_fit
from actors.planning.scaling import Scaling
from actors.topology import build_tree
from conf.loader import ConfError, load
from npu.platform.survey import Card, Survey
from supervisor.tree.spec import actors
from tests.published import write_config


@pytest.fixture
def host(tmp_path, monkeypatch):
    """The conf and the model for Qwen2.5-VL-7B, on a host with such cards."""

    def make(*settings, cards=4, gb=64, bfloat16=True):
        found = Survey((Card("a card", gb << 30, bfloat16),) * cards)
        monkeypatch.setattr(placement, "survey", lambda kind, timeout_s: found)
        conf = load("conf/qwen2.5-vl-7b-epd.toml", ["model.device=npu", *settings])
        model = model_for(conf, write_config(tmp_path, "qwen2.5-vl-7b-epd"))
        require_fit(conf, model)
        return conf, model

    return make


def cards_of(tree):
    workers = [each for each in actors(tree) if each.needs]
    assert all(each.devices == (f"npu:{each.args.card}",) for each in workers)
    return {each.name: each.args.card for each in workers}


def test_cards_are_dealt_in_turn_around_those_that_the_conf_names(host):
    assert list(cards_of(build_tree(*host())).values()) == [0, 1, 2]
    tree = build_tree(*host("prefill.devices=[[0]]", "decode.tensor_parallel=2", cards=3))
    assert list(cards_of(tree).values()) == [1, 0, 2, 0]


def test_scaling_moves_no_running_worker(host):
    growth = Scaling(*host(cards=5))
    first = cards_of(growth.tree({**growth.counts, "decode": 2}))
    growth.adopt({**growth.counts, "decode": 2})
    second = cards_of(growth.tree({**growth.counts, "decode": 2, "encoder": 2}))
    assert second == first | {"encoder-1": 4}


def test_workers_on_cards_are_spawned_with_their_stages_environment(host):
    tree = build_tree(*host('decode.env={HCCL_BUFFSIZE="64"}'))
    environments = {each.name: each.environment for each in actors(tree)}
    assert [name for name, each in environments.items() if not each.spawn] == [
        "api-0",
        "transfer-0",
    ]
    assert ("HCCL_BUFFSIZE", "64") in environments["decode-0"].variables
    assert environments["prefill-0"] == environments["encoder-0"] != environments["decode-0"]


def test_the_plan_trusts_the_cards_over_the_conf(host):
    with pytest.raises(ConfError, match=r"does not fit card 1: .* of its 16,384 MB"):
        host(gb=16)


def test_auto_takes_float16_on_cards_without_bfloat16(host):
    assert host("model.device=cuda", "model.dtype=auto")[1].dtype == "bfloat16"
    assert host("model.device=cuda", "model.dtype=auto", bfloat16=False)[1].dtype == "float16"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["decode.devices=[[2]]"], "decode.devices names card 2, but the visible cards are 2"),
        (["decode.tensor_parallel=4"], "each rank needs a card of its own"),
        (["model.device=cpu", "encoder.devices=[[0]]"], "encoder.devices .* runs on the CPU"),
        (["model.kernels=avx2"], "for the CPU"),
        (["model.dtype=float32"], "these cards lack"),
        (['decode.env={CUDA_VISIBLE_DEVICES="1"}'], "choose with decode.devices"),
    ],
)
def test_what_the_cards_cannot_do_is_refused(host, settings, words):
    with pytest.raises(ConfError, match=words):
        host(*settings, cards=2)
