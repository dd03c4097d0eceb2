"""Kills the leader of a replica that has a standby, while the stand-in cards decode."""

from bench.real_size import shared
from bench.real_size.measures import Tree
from supervisor.drill.client import open_session
from supervisor.drill.faults import FAULTS
from supervisor.drill.recovery.measure import Recovery, Streams, long_questions, recover
from supervisor.drill.traffic import Traffic

_PATIENCE_S = 600


async def with_standby(tree: Tree, streams: Streams) -> tuple[Recovery, float, int]:
    """The recovery in real time, the simulated pause, and the weights' bytes that successors read.

    The simulated pause has the supervisor's part in real time, and then the successor's in virtual
    time, up to the end of its first step that decodes every stream.
    """
    [kill] = (fault for fault in FAULTS if fault.kind == "SIGKILL")
    async with open_session() as session:
        traffic = Traffic(tree.server, session, 0, _PATIENCE_S)
        tree.dilate(0)
        await traffic.weigh_words()
        questions = await long_questions(traffic, streams)
        tree.dilate(1)
        recovery = await recover(traffic, questions, kill)
    assert recovery is not None
    first, later = shared.weights_read(tree.folder)
    if not first:
        raise RuntimeError("no read of weights was counted, not even at the first start")
    pause_s = recovery.verdict_s + recovery.ready_s + shared.resumed_in(tree.folder)[0]
    return recovery, pause_s, int(later)
