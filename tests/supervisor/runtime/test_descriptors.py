import resource
import socket
from contextlib import ExitStack
from signal import SIGKILL

from supervisor.tree import restart_policy


def limit_files(pid):
    """Leaves the process no free descriptor. Returns the limits that it had."""
    _, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    # Not the number in use, which may include a journal that is about to be closed.
    return resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, hard))


async def test_an_actor_that_runs_out_warns_once_and_blames_no_peer(tree):
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        toys = tree.toy("a", monitors=("b",), listener=listener), tree.toy("b", monitors=("a",))
        await tree.start(*toys)
        await tree.noted("a#0 Up b#0")
        await tree.noted("b#0 Up a#0")
        before = limit_files(pid := tree.pid("a"))
        tree.cast("a", "ping", "b", "outgoing")
        tree.cast("b", "ping", "a", "incoming")
        assert "ulimit" in (await tree.event("descriptors_low", "a")).detail
        await tree.supervisor.clock.sleep(0.3)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, before)

        await tree.noted("a#0 echoed outgoing")
        await tree.noted("b#0 echoed incoming")
    assert (len(tree.events("descriptors_low")), tree.events("verdict")) == (1, [])


async def test_a_supervisor_that_runs_out_warns_once_and_starts_the_actor_later(tree, monkeypatch):
    monkeypatch.setattr(restart_policy, "FIRST_BACKOFF_S", 0.1)
    await tree.start(tree.toy("a", vital=True), give_up_after_s=600)
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, before[1]))
    try:
        tree.signal("a", SIGKILL)
        await tree.event("failed", "a")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert "Too many open files" in tree.supervisor.last_exits["a"].detail
    await tree.until(lambda: tree.supervisor.state("a") == "ready")
    assert [event.actor for event in tree.events("descriptors_low")] == ["supervisor"]
