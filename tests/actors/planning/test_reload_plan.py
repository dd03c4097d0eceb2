import json
import random

import pytest
from msgspec.structs import replace

from actors.planning.devices import Placement
from actors.planning.needs import Device, Need
from actors.planning.reload_plan import (
    Drain,
    Footprint,
    Start,
    Stop,
    Switch,
    has_pause,
    on_free_cards,
    plan,
)
from actors.planning.scaling import Scaling
from conf.loader import load
from npu.config.spec import read_spec
from tests.published import CONFIGS

BESIDE = [Switch(), Drain()]


@pytest.fixture
def on_cards(tmp_path):
    """Plans Qwen2.5-72B at four ranks, on so many cards of 64 GB."""
    config = CONFIGS["qwen2.5-vl-72b-tp4"] | {"architectures": ["Qwen2ForCausalLM"]}
    config = {k: v for k, v in config.items() if k not in ("vision_config", "rope_scaling")}
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "qwen2"}))

    def scaling(cards, replicas, kept={}):  # noqa: B006
        model = replace(read_spec(tmp_path), device="npu", card_bytes=(64 << 30,) * cards)
        settings = ["prefill.replicas=0", "decode.tensor_parallel=4", f"decode.replicas={replicas}"]
        return Scaling(load(None, settings), model, kept=kept)

    return scaling


def steps_between(old, new):
    after = new.footprint(new.counts)
    steps = plan(old.footprint(old.counts), after)
    return steps, has_pause(steps, after)


def test_a_72b_that_fills_its_only_cards_needs_a_pause(on_cards):
    steps = [Switch(), Drain(), Start(("decode-0",))]
    assert steps_between(on_cards(4, 1), on_cards(4, 1)) == (steps, True)


def test_a_72b_starts_on_the_unused_cards(on_cards):
    old = on_cards(8, 1)
    moved = on_free_cards(old.placements, old.placements.values(), (64 << 30,) * 8)
    assert sorted(card for _, card in moved.values()) == [4, 5, 6, 7]
    assert steps_between(old, on_cards(8, 1, moved)) == ([Start(("decode-0",)), *BESIDE], False)


def test_four_replicas_of_a_72b_change_one_at_a_time_and_switch_half_way(on_cards):
    first, second, third = ([Stop(f"decode-{n}"), Start((f"decode-{n}",))] for n in range(3))
    steps = [*first, *second, Switch(), *third, Drain(), Start(("decode-3",))]
    assert steps_between(on_cards(16, 4), on_cards(16, 4)) == (steps, False)


def test_a_worker_moves_only_to_a_card_of_its_host_and_of_its_size():
    wanted = {"decode-0": Placement("b", 0), "decode-1": Placement("b", 1)}
    moved = on_free_cards(wanted, [*wanted.values(), Placement("a", 3)], (64, 64, 32, 64))
    assert moved == {"decode-0": Placement("b", 3), "decode-1": Placement("b", 1)}


def random_footprint(rng, cards):
    counts = {
        "encoder": rng.randint(0, 2),
        "prefill": rng.randint(0, 2),
        "decode": rng.randint(1, 4),
    }
    replicas = {f"{role}-{n}": role for role in counts for n in range(counts[role])}
    homes = {name: rng.randrange(cards) for name in replicas}
    devices = []
    for card in range(cards):
        here = [name for name in replicas if homes[name] == card]
        needs = (Need(name, replicas[name], rng.randint(1, 100 // len(here))) for name in here)
        devices.append(Device(f"card {card}", 100, tuple(needs), 1.0))
    return Footprint(devices, {}, replicas)


def test_in_any_plan_memory_holds_what_runs_and_a_generation_in_use_is_complete():
    kinds = set()
    for seed in range(500):
        rng = random.Random(seed)
        cards = rng.randint(1, 5)
        old, new = random_footprint(rng, cards), random_footprint(rng, cards)
        steps = plan(old, new)
        running, started, pause = set(old.replicas), [], has_pause(steps, new)
        assert (steps.count(Switch()), steps.count(Drain())) == (1, 1)
        assert steps.index(Switch()) < steps.index(Drain())

        def is_complete(footprint, replicas):
            roles = {footprint.replicas[name] for name in replicas}
            return roles >= {*footprint.replicas.values()} - {"prefill"}

        for step in steps:
            match step:
                case Start(replicas):
                    started += replicas
                case Stop(replica):
                    running.remove(replica)
                    assert is_complete(old, running), seed
                case Switch():
                    assert is_complete(new, started) != pause, seed
                case Drain():
                    running.clear()
            for before, after in zip(old.devices, new.devices, strict=True):
                used = sum(need.weights for need in before.needs if need.name in running)
                assert used + sum(n.weights for n in after.needs if n.name in started) <= 100, seed
        assert sorted(started) == sorted(new.replicas)
        kinds.add((pause, steps[1:] == BESIDE))
    assert kinds == {(False, True), (False, False), (True, False)}


def test_replicas_that_map_the_same_weights_count_them_once_however_many_run():
    replicas = {f"decode-{n}": "decode" for n in range(3)}
    ranks = (Need(f"{name}.rank-{r}", "decode", 50, 1) for name in replicas for r in range(2))
    host = Device("this host", 1000, (*ranks, Need("the API", "", head_room=7)), shared=200)
    parts = [Footprint([host], {}, replicas).part(host, [*replicas][:n]) for n in range(4)]
    assert [(part.weights, part.head_room) for part in parts] == [
        (0, 7),
        (102, 7),
        (104, 7),
        (106, 7),
    ]


def test_a_card_holds_the_language_model_until_its_last_engine_stops():
    sizes = {"encoder": (10, "vision"), "prefill": (100, "text"), "decode": (100, "text")}
    needs = (Need(f"{role}-0", role, size, kept_as=part) for role, (size, part) in sizes.items())
    card = Device("card 0", 1000, tuple(needs), shared=100)
    footprint = Footprint([card], {}, {f"{role}-0": role for role in sizes}, on_cards=True)
    assert footprint.part(card, ["encoder-0", "decode-0"]).weights == 110
