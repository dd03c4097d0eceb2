"""The memory plan, for the shipped confs and the real models' shapes."""

import re
from pathlib import Path

import pytest

from actors.planning import memory_plan
from actors.planning.devices import MB
from actors.planning.fit import require_fit
from actors.planning.memory_plan import Sizes
from actors.planning.needs import Device, Need, assign_blocks
from actors.planning.report import describe
from actors.topology import build_tree
from conf.loader import ConfError, load
from npu.config.spec import BLOCK_SIZE, read_spec
from supervisor.tree.spec import actors
from tests.published import CONFIGS, write_config

B7, B72, B32, B1, *_ = CONFIGS
GB = 1024 * MB

NO_KEEPER = "memory.keeper=false"


@pytest.fixture
def scenario(tmp_path, monkeypatch):
    """A shipped conf and its model, on a host of `host_gb` whose kernels are built or not."""

    def make(name, *overrides, host_gb=32, native=True):
        monkeypatch.setattr(memory_plan, "host_memory_bytes", lambda: int(host_gb * GB))
        monkeypatch.setattr(memory_plan, "supported_instruction_sets", lambda: ["avx2"])
        monkeypatch.setattr(memory_plan, "is_built", lambda _: native)
        conf = load(f"conf/{name}.toml", overrides)
        return conf, read_spec(write_config(tmp_path, name), conf.model.dtype, conf.model.processor)

    return make


def test_every_shipped_conf_has_its_model_here():
    shipped = {path.stem for path in (Path(__file__).parents[3] / "conf").glob("*.toml")}
    assert shipped == {"epd", "epd-one-tile", "epd-two-hosts", *CONFIGS}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_shipped_conf_fits_its_hardware_and_plans_every_worker_of_its_tree(scenario, name):
    conf, model = scenario(name, host_gb=8)
    on_cards = bool(conf.memory.cards_mb)
    require_fit(conf, model, on_cards=on_cards)
    sizes = Sizes.of(conf, model, on_cards=on_cards)
    assert sizes.kv_blocks["decode"] * BLOCK_SIZE >= 2 * conf.model.max_len
    planned = [need.name for device in sizes.devices for need in device.needs if need.role]
    workers = [each.name for each in actors(build_tree(conf, model)) if each.needs]
    assert sorted(planned) == sorted(workers)


def test_the_card_that_the_encoder_shares_bounds_the_kv_of_every_rank(scenario):
    sizes = Sizes.of(*scenario(B72), on_cards=True)
    shared, *others, _ = sizes.devices
    assert [need.name for need in shared.needs] == ["encoder-0", "decode-0.rank-3", "keeper"]
    block = 320 * 1024 // 4 * BLOCK_SIZE
    assert 0 <= 0.9 * 64 * GB - shared.used(sizes.kv_blocks) < block
    assert all(card.budget - card.used(sizes.kv_blocks) > GB for card in others)


def test_what_one_role_cannot_use_goes_to_the_other():
    big = Device("big", 1000, (Need("a", "a", block_bytes=1), Need("b", "b", 100, 0, 0, 2)), 1.0)
    small = Device("small", 50, (Need("a", "a", block_bytes=1),), 1.0)
    assert assign_blocks([big], {}, {"a": 999, "b": 999}) == {"a": 300, "b": 300}
    assert assign_blocks([big], {}, {"a": 999, "b": 10}) == {"a": 880, "b": 10}
    assert assign_blocks([big], {"a": 700}, {"b": 999}) == {"a": 700, "b": 100}
    assert assign_blocks([big, small], {}, {"a": 999, "b": 999}) == {"a": 50, "b": 425}


@pytest.mark.parametrize(
    ("name", "settings", "host_gb", "problem", "remedies"),
    [
        (B72, ["memory.fraction=1.0"], 0, "card 0: .* head-room of 4,658", ["memory.fraction"]),
        (B72, ["prefill.replicas=1", NO_KEEPER], 0, "= 181,", ["prefill.replicas"]),
        (B72, ["decode.tensor_parallel=2"], 0, "weights 69,", ["decode.tensor_parallel"]),
        (B32, ["memory.fraction=0.6"], 0, "32,768 tokens", ["memory.fraction", "model.max_len"]),
        (B32, ["decode.kv_cache_mb=32768"], 0, "KV 16,384 .decode.kv", ["decode.kv_cache_mb"]),
        (B1, ["model.max_len=131072"], 6, "this host: .* KV 4,096", ["model.max_len"]),
        (B1, ["memory.fraction=1"], 16, "head-room", ["memory.fraction"]),
        (B1, ["transfer.capacity_mb=99999"], 16, "budget is 0", ["transfer.capacity_mb"]),
        (B72, [], 64, "No one change .* more memory", []),
    ],
)
def test_a_plan_that_does_not_fit_is_refused_with_changes_that_do(
    scenario, name, settings, host_gb, problem, remedies
):
    def check(*changes):
        conf, model = scenario(name, *settings, *changes, host_gb=host_gb or 32)
        require_fit(conf, model, on_cards=not host_gb)

    with pytest.raises(ConfError, match=problem) as refusal:
        check()
    advice = re.findall(r"([\w.]+)=([\d.]+)", str(refusal.value))
    assert [key for key, _ in advice] == remedies
    for key, value in advice:
        check(f"{key}={value}")
        if key == "model.max_len":
            with pytest.raises(ConfError):
                check(f"{key}={int(value) + BLOCK_SIZE}")


def test_a_replica_needs_a_card_for_each_rank(scenario):
    with pytest.raises(ConfError, match=r"decode.tensor_parallel is 8.*lists 4"):
        Sizes.of(*scenario(B72, "decode.tensor_parallel=8"), on_cards=True)


@pytest.mark.parametrize(("size", "tokens"), [(1, 2048), (8, 2048), (16, 1024)])
def test_a_stated_cache_may_be_smaller_than_max_len_and_bounds_all_ranks(scenario, size, tokens):
    conf, model = scenario(B1, "engine.kv_cache_mb=64", f"decode.tensor_parallel={size}")
    require_fit(conf, model)
    assert Sizes.of(conf, model).kv_blocks == {"decode": tokens // BLOCK_SIZE}


def test_on_the_cpu_kv_keeps_to_a_quarter_unless_a_request_or_a_fraction_wants_more(scenario):
    def host(*settings, **options):
        sizes = Sizes.of(*scenario(B1, *settings, **options))
        assert sizes.fits
        return sizes.devices[0].kv(sizes.kv_blocks), sizes.devices[0].used(sizes.kv_blocks)

    assert host("prefill.replicas=1")[0] == 8 * GB
    assert host("model.max_len=131072", host_gb=8)[0] == 4 * GB
    assert host("engine.max_sequences=2")[0] == GB
    assert host("memory.fraction=0.75")[1] == pytest.approx(24 * GB, abs=MB)


def test_without_a_keeper_mapped_weights_count_once_and_copies_for_each_engine(scenario):
    def weights_gb(*settings, **options):
        sizes = Sizes.of(*scenario(B1, "decode.replicas=3", NO_KEEPER, *settings, **options))
        return sizes.devices[0].weights / GB

    whole, table = 1_235_814_400 * 2 / GB, 128256 * 2048 * 2 / GB
    # Each engine packs every matrix, and the tied head is its only embedding table.
    for settings in ([], ["model.dtype=float32"], ["decode.tensor_parallel=2"]):
        assert weights_gb(*settings) == pytest.approx(3 * whole, abs=0.01)
    assert weights_gb(native=False) == pytest.approx(table + 3 * 2 * whole, abs=0.01)


def test_workers_on_one_device_share_their_keepers_copy_and_a_standby_takes_no_kv(scenario):
    def last_card(*settings):
        conf, model = scenario(B72, "engine.kv_cache_mb=16000", *settings)
        sizes = Sizes.of(conf, model, on_cards=True)
        card = sizes.devices[3]
        return card.weights, card.activations, card.kv(sizes.kv_blocks)

    weights, activations, kv = last_card()
    assert last_card("decode.standby=true") == (weights, 2 * activations, kv)
    both = ("prefill.replicas=1", "prefill.tensor_parallel=4")
    both += ("prefill.devices=[[1,2,3,0]]", "decode.devices=[[1,2,3,0]]")
    assert last_card(*both) == (weights, 2 * activations, 2 * kv)
    assert last_card(*both, NO_KEEPER)[0] == 2 * weights
    one, three = (Sizes.of(*scenario(B1, f"decode.replicas={n}")).devices[0] for n in (1, 3))
    assert three.weights == one.weights


def test_the_plan_says_what_a_request_and_an_image_take(scenario):
    text = "\n".join(describe(*scenario(B7, "decode.kv_cache_mb=5400"), on_cards=True))
    assert "57,344 bytes a token, 1,792 MB for max_len" in text
    assert re.search(r"decode engine: .* max_len \(32,768\) at once: 3\n", text)
    assert "at most 4,096 tokens" in text
    assert "without cards, the model also fits" in text
