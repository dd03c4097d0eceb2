import subprocess
import sys

from actors.keeper.holdings import Holder, Holdings, Pool
from actors.keeper.protocol import Loading, Missing, Region, Weights
from supervisor.ipc.messages import Dependents, Identity

SLAB, KV = Region(1, "slab"), Region(2, "kv")


def opens(holdings, name, lineage, key="model", incarnation=0):
    holdings.pools.setdefault(holder := Holder(name, lineage), Pool())
    return holdings.open_weights(holder, Identity(name, incarnation), key)


def loaded():
    holdings = Holdings()
    assert opens(holdings, "decode-0", 1) == Missing()
    holdings.add_slab(Identity("decode-0", 0), SLAB)
    holdings.add_tensor(Holder("decode-0", 1), "kv", KV)
    return holdings


def test_one_worker_loads_and_the_others_see_only_what_it_has_published():
    holdings = loaded()
    assert opens(holdings, "prefill-0", 2) == Loading("decode-0")
    assert opens(holdings, "encoder-0", 3, "vision") == Missing()
    holdings.publish(Identity("decode-0", 0), b"manifest")
    holdings.forget_loaders({Identity("decode-0", 0)})
    assert opens(holdings, "prefill-0", 2) == Weights([SLAB], b"manifest")
    assert holdings.unused == []


def test_what_a_dead_loader_left_is_freed_and_the_next_worker_loads():
    holdings = loaded()
    holdings.forget_loaders({Identity("decode-0", 0)})
    holdings.add_slab(Identity("decode-0", 0), late := Region(3, "late"))
    assert holdings.unused == [SLAB, late]
    assert opens(holdings, "prefill-0", 2) == Missing()


def test_a_pool_ends_with_its_lineage_and_weights_with_their_last_user():
    holdings = loaded()
    holdings.publish(Identity("decode-0", 0), b"")
    holdings.keep_only(Dependents([0], 0, ["decode-0"]))  # sent before the lineage began
    assert holdings.unused == []
    holdings.keep_only(Dependents([2], 2, ["decode-0"]))  # a planned successor is yet to start
    assert holdings.unused == [KV]
    holdings.keep_only(Dependents([2], 2, []))
    assert holdings.unused == [KV, SLAB]


def test_weights_that_are_packed_otherwise_replace_those_that_nobody_uses():
    holdings = loaded()
    holdings.publish(Identity("decode-0", 0), b"")
    assert opens(holdings, "decode-0", 1, "model, plain torch", incarnation=1) == Missing()
    assert holdings.unused == [SLAB]


def test_a_cpus_keeper_does_not_import_torch():
    code = "import sys, actors.keeper.actor; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
