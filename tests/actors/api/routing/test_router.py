from types import SimpleNamespace

from actors.api.lifecycle.request_state import Replica
from actors.api.routing.router import Router
from conf.schema import RouterConf
from supervisor.ipc.messages import Census, Identity
from supervisor.runtime.clock import AwakeClock


async def test_readiness_waits_for_a_first_start_and_not_for_a_stage_that_scaling_added():
    counts = {"prefill": 1, "decode": 1}
    args = SimpleNamespace(
        router=RouterConf(), replicas=counts, prefill_capacity=0, decode_capacity=0
    )
    args.model = SimpleNamespace(block_size=16)
    router = Router(args, AwakeClock())
    router.add(Replica(Identity("decode-0", 0), "decode", link=None))
    router.expect(Census(replicas=counts, starting=["prefill"]))
    assert not router.can_serve()

    router.expect(Census(replicas=counts))
    assert (router.can_serve(), router.degraded()) == (True, ["prefill"])
