import pytest
from msgspec.structs import replace

from actors.planning.scaling import Scaling
from conf.loader import load
from npu.config.spec import read_spec
from supervisor.tree.spec import actors


@pytest.fixture
def scaling(tiny_model, monkeypatch):
    monkeypatch.setattr("actors.planning.memory_plan.host_memory_bytes", lambda: 16 << 30)
    return lambda *settings: Scaling(load(None, settings), read_spec(tiny_model))


def test_a_new_engine_gets_the_cache_that_the_first_had(scaling):
    plan = scaling()
    first = {each.name: each for each in actors(plan.tree(plan.counts))}
    later = {each.name: each for each in actors(plan.tree(plan.counts | {"decode": 4}))}
    assert later["decode-3"].args == later["decode-0"].args == first["decode-0"].args
    assert "decode-3" in later["api-0"].monitors


def test_there_is_room_for_successors_and_replicas_only_while_their_caches_fit(scaling):
    plan = scaling("engine.kv_cache_mb=4000")
    assert plan.fits(plan.counts, {"decode-0"})
    assert plan.fits(plan.counts | {"decode": 2}, {"api-0", "transfer-0"})
    assert not plan.fits(plan.counts, {"decode-0", "prefill-0"})
    assert not plan.fits(plan.counts | {"decode": 3}, ())


def test_caches_that_fill_the_memory_leave_no_room_for_a_successor(scaling):
    plan = scaling("memory.fraction=0.8")
    assert plan.fits(plan.counts, ())
    assert not plan.fits(plan.counts, {"decode-0"})


def test_a_successor_needs_space_on_its_predecessors_card_and_a_new_replica_takes_a_free_one(
    tiny_model,
):
    model = replace(read_spec(tiny_model), device="npu", card_bytes=(32 << 30,) * 4)
    full, half = (Scaling(load(None, [f"engine.kv_cache_mb={mb}"]), model) for mb in (20000, 9000))
    assert half.fits(half.counts, {"decode-0"})
    assert not full.fits(full.counts, {"decode-0"})
    assert full.fits(full.counts, {"api-0"})

    more = full.counts | {"prefill": 2}
    assert full.fits(more, ())
    cards = {each.name: each.devices for each in actors(full.tree(more))}
    assert (cards["decode-0"], cards["prefill-1"]) == (("npu:2",), ("npu:3",))


def test_a_replica_that_was_refused_or_scaled_away_has_no_claim_on_a_card(tiny_model):
    model = replace(read_spec(tiny_model), device="npu", card_bytes=(32 << 30,) * 5)
    plan = Scaling(load(None, ["engine.kv_cache_mb=20000"]), model)
    plan.tree(plan.counts | {"decode": 8})
    plan.adopt(plan.counts | {"decode": 2})
    plan.adopt(plan.counts)
    plan.adopt(plan.counts | {"prefill": 2})

    both = plan.counts | {"prefill": 2, "decode": 2}
    assert plan.fits(both, ())
    cards = {each.name: each.devices for each in actors(plan.tree(both))}
    assert (cards["prefill-1"], cards["decode-1"]) == (("npu:3",), ("npu:4",))
