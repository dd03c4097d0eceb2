import asyncio
import gc
import os
import socket
from signal import SIGHUP, SIGINT, SIGKILL, SIGSTOP, SIGTERM

import pytest

from supervisor.process import auxiliary_process
from supervisor.tree import restart_policy
from supervisor.tree.spec import Environment, GroupSpec
from supervisor.tree.supervisor import GaveUp, StartRefused


@pytest.mark.parametrize(
    ("strategy", "restarted"),
    [("one_for_one", "b"), ("one_for_all", "abc"), ("rest_for_one", "bc")],
)
async def test_a_death_restarts_those_that_the_strategy_names(tree, strategy, restarted):
    await tree.start(GroupSpec("group", strategy, tuple(map(tree.toy, "abc"))), tree.toy("z"))
    tree.signal("b", SIGKILL)
    for name in restarted:
        await tree.ready(name, 1)

    assert tree.incarnations() == {name: int(name in restarted) for name in "abcz"}
    reasons = {name: exit.reason for name, exit in tree.supervisor.last_exits.items()}
    assert reasons == {**dict.fromkeys(restarted, "sibling"), "b": "crashed"}
    assert tree.supervisor.last_exits["b"].detail == "killed by SIGKILL"


async def test_rest_for_one_starts_each_actor_once_those_before_it_are_ready(tree):
    await tree.start(*map(tree.toy, "abc"), strategy="rest_for_one")
    steps = [f"{name}#0 {step}" for name in "abc" for step in ("starting", "started")]
    assert tree.journal() == steps


async def test_a_crash_is_recorded_with_its_cause_and_its_traceback(tree):
    await tree.start(tree.toy("a"), tree.toy("b"))
    tree.cast("a", "raise_error")
    tree.cast("b", "exit", 2)
    await tree.ready("a", 1)
    await tree.ready("b", 1)

    exits = tree.supervisor.last_exits
    assert (exits["a"].reason, exits["a"].detail) == ("crashed", "ValueError: a toy broke")
    assert "in raise_error" in exits["a"].stack
    assert (exits["b"].reason, exits["b"].detail) == ("crashed", "exited with status 2")


async def test_a_vital_actor_past_its_intensity_ends_the_tree_and_leaves_no_process(tree):
    await tree.start(tree.toy("a", vital=True), tree.toy("b"), max_restarts=2)
    for incarnation in range(3):
        await tree.ready("a", incarnation)
        tree.signal("a", SIGKILL)

    with pytest.raises(GaveUp, match=r"a died 3 times.*killed by SIGKILL"):
        await tree.ended()
    assert tree.processes() == set()


async def test_a_replica_that_cannot_start_is_retried_while_its_sibling_serves(tree, monkeypatch):
    monkeypatch.setattr(restart_policy, "FIRST_BACKOFF_S", 0.125)
    replicas = tree.toy("a", "fail_if", "broken"), tree.toy("b")
    await tree.start(GroupSpec("replicas", "one_for_one", replicas, vital=True))
    tree.touch("broken")
    tree.signal("a", SIGKILL)
    await tree.until(lambda: len(tree.events("failed", "a")) >= 2)
    await tree.ready("b")

    assert [event.detail for event in tree.events("failed", "a")[:2]] == [
        "failed to start (3 in a row); next try in 0.5 s",
        "failed to start (4 in a row); next try in 1 s",
    ]
    assert (tree.supervisor.state("a"), tree.supervisor.state("b")) == ("failed", "ready")
    assert tree.supervisor.census().why_down == {
        "actor": "a cannot start: RuntimeError: there is a file named broken"
    }

    (tree.folder / "broken").unlink()
    await tree.until(lambda: tree.supervisor.state("a") == "ready")
    assert tree.incarnations()["b"] == 0
    assert tree.supervisor.census().why_down == {}


async def test_the_tree_gives_up_when_every_replica_of_a_vital_group_has_failed(tree):
    tree.touch("broken")
    replicas = tuple(tree.toy(name, "fail_if", "broken") for name in "ab")
    tree.launch(GroupSpec("replicas", "one_for_one", replicas, vital=True))

    with pytest.raises(GaveUp, match=r"failed to start.*there is a file named broken"):
        await tree.ended()
    assert min(tree.incarnations().values()) >= 2


async def test_an_actor_that_can_never_start_ends_the_tree_with_one_line_and_no_retry(tree):
    tree.touch("missing")
    tree.launch(tree.toy("a", "refuse_if", "missing"))

    with pytest.raises(StartRefused, match=r"^a cannot start: the model is missing$"):
        await tree.ended()
    assert tree.incarnations() == {"a": 0}


async def test_a_refusal_from_an_actor_that_has_served_is_only_a_failed_start(tree, monkeypatch):
    monkeypatch.setattr(restart_policy, "FIRST_BACKOFF_S", 0.01)
    await tree.start(tree.toy("a", "refuse_if", "missing"))
    tree.touch("missing")
    tree.signal("a", SIGKILL)

    await tree.event("failed", "a")
    assert not tree.running.done()


async def test_an_actor_waits_for_what_it_needs_while_the_others_serve(tree):
    tree.launch(tree.toy("a", needs="weights"), tree.toy("b"))
    await tree.ready("b")
    assert tree.incarnations() == {"b": 0}
    assert tree.supervisor.state("a") == "starting"
    assert not tree.supervisor.all_ready.is_set()

    tree.supervisor.provide("weights")
    await tree.until(tree.supervisor.all_ready.is_set)


async def test_a_connection_made_while_its_actor_is_down_is_served_by_the_successor(tree):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        await tree.start(tree.toy("a", "wait_when_restarted", "go", listener=listener))
        tree.signal("a", SIGKILL)
        await tree.noted("a#1 starting")

        reader, writer = await asyncio.open_connection(*listener.getsockname())
        tree.touch("go")
        assert await asyncio.wait_for(reader.read(), 60) == b"1"
        writer.close()


async def test_actors_stop_one_by_one_in_the_reverse_of_their_order(tree):
    await tree.start(*(tree.toy(name, entry="Recorder") for name in "abc"))
    tree.supervisor.stop()
    await tree.ended()

    assert tree.journal()[-3:] == ["c#0 exit 0", "b#0 exit 0", "a#0 exit 0"]
    assert tree.events("verdict") == []
    assert tree.processes() == set()


async def test_a_stop_leaves_no_frozen_or_starting_actor_behind(tree, monkeypatch):
    monkeypatch.setattr("supervisor.tree.incarnation_runner.EXIT_S", 0.5)
    tree.launch(tree.toy("frozen"), tree.toy("starting", "wait_for", "never"))
    await tree.ready("frozen")
    await tree.noted("starting#0 starting")
    tree.signal("frozen", SIGSTOP)
    tree.supervisor.stop()

    await tree.ended()
    await tree.until(lambda: not tree.processes())


async def test_a_drain_waits_for_the_living_and_not_for_the_dead(tree):
    await tree.start(tree.toy("a"), tree.toy("b"))
    drain = asyncio.create_task(tree.supervisor.drain(300))
    await tree.noted("a#0 draining")
    tree.signal("b", SIGKILL)
    await tree.ready("b", 1)
    assert tree.supervisor.state("a") == "draining"
    assert not drain.done()

    tree.touch("drained")
    await tree.until(drain.done)
    assert tree.events("drain_cut") == []


async def test_a_drain_that_takes_too_long_is_cut(tree):
    await tree.start(tree.toy("a"))
    await tree.supervisor.drain(0.05)
    assert len(tree.events("drain_cut")) == 1


async def test_actors_and_their_fork_server_ignore_the_signals_that_stop_the_tree(tree):
    await tree.start(tree.toy("a"), tree.toy("b"))
    servers = tree.fork_servers()
    for pid in (tree.pid("a"), *servers):
        os.kill(pid, SIGTERM)
        os.kill(pid, SIGINT)
        os.kill(pid, SIGHUP)
    tree.signal("b", SIGKILL)
    await tree.ready("b", 1)

    await tree.call("a", "set_load", 0)
    assert (tree.incarnations()["a"], tree.fork_servers()) == (0, servers)


async def test_a_killed_fork_server_is_replaced_and_costs_no_actor(tree):
    await tree.start(tree.toy("a"), tree.toy("b"))
    for _ in range(2):  # the second has never forked
        [server] = await tree.until(tree.fork_servers)
        os.kill(server, SIGKILL)
        # It is still listed for a turn of the loop after it is reaped.
        await tree.until(lambda pid=server: pid not in {*tree.processes(), *tree.fork_servers()})
    tree.signal("a", SIGKILL)

    await tree.until(lambda: len(tree.events("ready", "a")) == 2)
    assert tree.incarnations() == {"a": 1, "b": 0}


@pytest.mark.parametrize("during_a_launch", [False, True])
async def test_a_frozen_fork_server_is_named_and_replaced_and_costs_no_start(
    tree, monkeypatch, during_a_launch
):
    await tree.start(tree.toy("a"), tree.toy("b"))
    [server] = tree.fork_servers()
    # Only for the stopped one: a sound server sleeps while a child that it forks waits for a CPU.
    with monkeypatch.context() as patch:
        patch.setattr(auxiliary_process, "FROZEN_S", 0.5)
        os.kill(server, SIGSTOP)
        if during_a_launch:
            tree.signal("a", SIGKILL)
        event = await tree.event("auxiliary_lost", "supervisor.fork-server-0")
    assert (event.reason, event.detail.endswith("the process is stopped")) == ("silent", True)
    if not during_a_launch:
        tree.signal("a", SIGKILL)

    await tree.until(lambda: len(tree.events("ready", "a")) == 2)
    assert tree.incarnations() == {"a": 1, "b": 0}
    assert tree.supervisor.last_exits["a"].detail == "killed by SIGKILL"
    await tree.until(lambda: server not in tree.processes())


async def test_a_fork_server_that_dies_during_a_launch_leaves_one_successor(tree, monkeypatch):
    monkeypatch.setattr(auxiliary_process, "FROZEN_S", 300)  # it must live until the test kills it
    await tree.start(tree.toy("a"))
    [server] = tree.fork_servers()
    os.kill(server, SIGSTOP)
    tree.signal("a", SIGKILL)
    await tree.until(lambda: tree.incarnations()["a"] == 1)
    os.kill(server, SIGKILL)

    await tree.until(lambda: len(tree.events("ready", "a")) == 2)
    assert tree.incarnations() == {"a": 1}
    await tree.close()
    assert tree.processes() == set()


async def test_an_import_that_fails_in_the_fork_server_is_named(tree):
    tree.launch(tree.toy("a", environment=Environment(("no_such_module",)), vital=True))
    with pytest.raises(GaveUp, match="No module named 'no_such_module'"):
        await tree.ended()


async def test_an_environment_adds_to_the_module_path_and_concerns_only_its_own_actors(tree):
    (tree.folder / "vendor_kit.py").write_text("import os; os.environ['KIT'] = 'loaded'")
    own = Environment(("vendor_kit",), (("PYTHONPATH", str(tree.folder)),))
    tree.launch(tree.toy("a", environment=own, vital=True), tree.toy("b"))
    await tree.until(lambda: tree.supervisor.all_ready.is_set() or tree.running.done())

    assert await tree.call("a", "variable", "KIT") == "loaded"
    assert await tree.call("b", "variable", "KIT") is None


async def test_many_restarts_leak_no_descriptor_and_no_process(tree):
    def descriptors():
        return [len(os.listdir(f"/proc/{pid}/fd")) for pid in pids]

    await tree.start(tree.toy("a"), tree.toy("b", monitors=("a",)))
    pids = os.getpid(), tree.pid("b"), *tree.fork_servers()
    gc.collect()
    gc.disable()  # a full collection may be hours away in a quiet supervisor
    try:
        before = descriptors()
        for incarnation in range(20):
            tree.signal("a", SIGKILL)
            await tree.ready("a", incarnation + 1)
        # One to spare, for a journal that was open at either count.
        await tree.until(
            lambda: all(a <= b + 1 for a, b in zip(descriptors(), before, strict=True))
        )
    finally:
        gc.enable()
    assert len(tree.processes()) == 3


async def test_the_children_of_a_dead_actor_do_not_stay_as_zombies(tree):
    await tree.start(tree.toy("a"))
    orphan = await tree.call("a", "leave_an_orphan")
    await tree.until(lambda: _is_dead(orphan))
    tree.signal("a", SIGKILL)
    await tree.ready("a", 1)
    assert orphan not in tree.processes()


def _is_dead(pid):
    with open(f"/proc/{pid}/stat") as stat:
        return stat.read().split()[2] == "Z"


async def test_a_crash_that_cannot_be_explained_is_restarted_all_the_same(tree):
    async def explain(cause):
        raise OSError("stale handle")

    await tree.start(tree.toy("a"), explain_crash=explain)
    tree.signal("a", SIGKILL)
    await tree.ready("a", 1)
    assert tree.supervisor.last_exits["a"].detail == (
        "killed by SIGKILL (no more could be learnt: OSError('stale handle'))"
    )
