import pytest

from actors.growth import Growth
from conf.loader import load
from npu.spec import read_spec
from supervisor.spec import actors


@pytest.fixture
def growth(tiny_model, monkeypatch):
    monkeypatch.setattr("actors.sizing.host_memory_bytes", lambda: 16 << 30)
    return lambda *settings: Growth(load(None, settings), read_spec(tiny_model))


def test_a_new_engine_gets_the_cache_that_the_first_had(growth):
    plan = growth()
    first = {each.name: each for each in actors(plan.tree(plan.counts))}
    later = {each.name: each for each in actors(plan.tree(plan.counts | {"decode": 4}))}
    assert later["decode-3"].args == later["decode-0"].args == first["decode-0"].args
    assert "decode-3" in later["api-0"].monitors


def test_there_is_room_for_successors_and_replicas_only_while_their_caches_fit(growth):
    plan = growth("engine.kv_cache_mb=4000")
    assert plan.has_room(plan.counts, {"decode-0"})
    assert plan.has_room(plan.counts | {"decode": 2}, {"api-0", "transfer-0"})
    assert not plan.has_room(plan.counts, {"decode-0", "prefill-0"})
    assert not plan.has_room(plan.counts | {"decode": 3}, ())


def test_caches_that_fill_the_memory_leave_no_room_for_a_successor(growth):
    plan = growth("memory.fraction=0.8")
    assert plan.has_room(plan.counts, ())
    assert not plan.has_room(plan.counts, {"decode-0"})
