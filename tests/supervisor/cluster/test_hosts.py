import asyncio
import dataclasses
import os
import time
from signal import SIGCONT, SIGKILL, SIGSTOP

import pytest

from supervisor.cluster import messages
from supervisor.cluster.hosts import ClusterError, ProvisionedHosts
from supervisor.process.host import LaunchError
from supervisor.telemetry import logs
from supervisor.tree.spec import Environment, GroupSpec, Timeouts
from supervisor.tree.supervisor import StartRefused
from tests.supervisor.cluster.conftest import ToyProvision
from tests.supervisor.harness import TOYS

pytestmark = pytest.mark.heavy

BOUND_S = 3.0


async def linked(cluster, far=("b",), near=(), **options):
    """`near` monitors `far`, and has a link to its mailbox. The detectors have their defaults."""
    tree, timeouts = cluster.tree, Timeouts()
    await cluster.start(
        tree.toy("near", hosts=near, monitors=("far",), timeouts=timeouts),
        tree.toy("far", hosts=far, timeouts=timeouts, vital=True),
        **options,
    )
    await tree.noted("near#0 Up far#0")
    tree.cast("near", "ping", "far", "hello")
    await tree.noted("near#0 echoed hello")
    return tree


async def unreachable_in_time(tree):
    began = time.monotonic()
    await tree.until(lambda: tree.journal("near#0 Down"))
    assert time.monotonic() - began < BOUND_S
    assert tree.journal("near#0 Down") == [" far#0 unreachable"]


@pytest.mark.parametrize("cluster", ["ipv4", "ipv6"], indirect=True)
async def test_an_actor_runs_on_its_host_and_its_mailbox_is_reached_across_the_link(cluster):
    tree = await linked(cluster)
    assert (cluster.host_of("near"), cluster.host_of("far")) == ("a", "b")
    assert tree.pid("far") in cluster.network["b"].pids()
    assert await tree.call("far", "variable", "FACTS") == "found there"

    before = cluster.network["b"].traffic()[0]
    tree.cast("near", "ping", "far", text := "x" * 1_000_000)
    await tree.noted(f"near#0 echoed {text}")
    assert cluster.network["b"].traffic()[0] - before > len(text)

    await tree.close()
    await tree.until(lambda: not cluster.network["b"].pids())


async def test_the_detectors_find_a_crash_a_freeze_and_a_hang_on_another_host(cluster):
    tree, quick = cluster.tree, Timeouts(0.05, 1.0, 1.0)
    await cluster.start(tree.toy("far", hosts=("b",), timeouts=quick), timeout_s=30)
    faults = [
        (lambda: tree.cast("far", "raise_error"), "crashed", "a toy broke", "raise_error"),
        (lambda: tree.signal("far", SIGKILL), "crashed", "killed by SIGKILL", ""),
        (lambda: tree.signal("far", SIGSTOP), "silent", "the process is stopped", "_beat"),
        (lambda: tree.cast("far", "work", "hang_in_layer"), "stalled", "layer 17", "hang_in_layer"),
    ]
    for incarnation, (inject, reason, detail, frame) in enumerate(faults, 1):
        inject()
        await tree.ready("far", incarnation)
        verdict = tree.events("verdict")[-1]
        assert (verdict.reason, detail in verdict.detail) == (reason, True), verdict
        assert frame in verdict.stack
    assert tree.events("host_lost") == []


async def test_what_an_actor_prints_on_another_host_reaches_this_log(cluster, monkeypatch):
    monkeypatch.setattr(logs, "pass_on", (lines := []).append)
    tree = cluster.tree
    (tree.folder / "noisy.py").write_text("print('a library speaks', flush=True)")
    noisy = dataclasses.replace(TOYS, preload=("noisy", *TOYS.preload))
    cluster.launch(tree.toy("far", hosts=("b",), environment=noisy))
    cluster.start_agent("b", {"PYTHONPATH": str(tree.folder)})
    await tree.until(lambda: any("a library speaks" in line for line in lines))


async def test_an_import_that_fails_on_another_host_is_named(cluster):
    tree = cluster.tree
    cluster.launch(tree.toy("far", hosts=("b",), environment=Environment(("no_such_module",))))
    cluster.start_agent("b")
    assert "No module named 'no_such_module'" in (await tree.event("verdict", "far")).detail


@pytest.mark.parametrize("way", ["ab", "ba", None], ids=["outward", "inward", "unplugged"])
async def test_a_partition_in_either_direction_is_found_at_both_ends_and_heals(cluster, way):
    tree = await linked(cluster)
    pid = tree.pid("far")
    cluster.network.drop(*way) if way else cluster.network["b"].ip("link set eth0 down")
    await unreachable_in_time(tree)
    assert "its host b is out of reach" in tree.events("verdict")[0].detail
    await tree.until(lambda: pid not in cluster.network["b"].pids())
    assert tree.supervisor.state("far") == "restarting"

    cluster.network["b"].ip("link set eth0 up")
    cluster.network.heal()
    await tree.noted("near#0 Up far#1")
    assert tree.incarnations() == {"near": 0, "far": 1}


async def test_the_replicas_of_a_killed_host_restart_on_the_next_one_listed(cluster):
    tree = await linked(cluster, far=("b", "c"))
    await tree.event("host_joined", "c")
    assert cluster.host_of("far") == "b"
    cluster.network["b"].kill()
    await unreachable_in_time(tree)
    await tree.ready("far", 1)
    assert cluster.host_of("far") == "c"


async def test_the_ranks_of_a_group_move_together_and_may_move_to_the_supervisors_host(cluster):
    tree = cluster.tree
    ranks = tuple(tree.toy(name, hosts=("b", "a")) for name in ("r0", "r1"))
    await cluster.start(GroupSpec("group", "one_for_all", ranks))
    assert {cluster.host_of(rank.name) for rank in ranks} == {"b"}
    cluster.network["b"].kill()
    for rank in ranks:
        await tree.ready(rank.name, 1)
        assert cluster.host_of(rank.name) == "a"


async def test_a_host_that_is_lost_again_and_again_never_makes_the_tree_give_up(cluster):
    tree = await linked(cluster, max_restarts=0)
    for incarnation in (1, 2):
        cluster.network["b"].kill()
        await tree.until(lambda: len(tree.events("host_lost")) == incarnation)  # noqa: B023
        cluster.start_agent("b")
        await tree.ready("far", incarnation)
    assert tree.events("failed") == []


async def test_an_actor_whose_agent_froze_is_heard_no_more_and_dies_when_that_wakes(cluster):
    tree = cluster.tree
    far = tree.toy("far", hosts=("b",), monitors=("near",), timeouts=Timeouts())
    far = dataclasses.replace(far, entry="tests.supervisor.cluster.toys:Late")
    await cluster.start(tree.toy("near", monitors=("far",)), far)
    await tree.noted("far#0 Up near#0")
    pid = tree.pid("far")
    tree.cast("far", "ping_when", "near", "late", "go")
    await tree.call("far", "variable", "HOME")
    cluster.agents["b"].send_signal(SIGSTOP)
    await unreachable_in_time(tree)

    tree.touch("go")
    await tree.noted("far#0 pinged late")
    cluster.agents["b"].send_signal(SIGCONT)
    await tree.noted("near#0 Up far#1")
    assert pid not in cluster.network["b"].pids()
    assert tree.journal("near#0 got") == []
    assert tree.incarnations() == {"near": 0, "far": 1}


async def test_a_link_that_is_down_between_two_other_hosts_ends_in_a_down(cluster):
    tree = await linked(cluster, near=("c",))
    cluster.network.cut("b", "c")
    await unreachable_in_time(tree)
    assert "its link with near broke" in (await tree.event("verdict", "far")).detail
    assert tree.events("host_lost") == []


async def test_a_supervisor_that_stands_still_costs_no_actor_on_another_host(cluster):
    tree = await linked(cluster, timeout_s=1.0)
    time.sleep(2.0)  # noqa: ASYNC251
    await asyncio.sleep(0.3)
    assert await tree.call("far", "variable", "FACTS") == "found there"
    assert tree.events("verdict") == tree.events("host_lost") == []


async def test_a_host_with_another_version_is_refused_by_name(cluster, monkeypatch):
    theirs = messages.version()
    monkeypatch.setattr(messages, "version", lambda: "0.0.1")
    cluster.launch(cluster.tree.toy("far", hosts=("b",)))
    cluster.start_agent("b")
    with pytest.raises(ClusterError) as refusal:
        await cluster.tree.ended()
    message = str(refusal.value)
    assert message.startswith(f"the host b cannot join: it runs Vigil {theirs.partition('+')[0]}+")
    assert message.endswith("the supervisor runs 0.0.1")


async def test_an_unfit_host_stops_a_tree_that_starts_and_not_one_that_has_served(cluster):
    tree = cluster.tree
    await cluster.start(tree.toy("far", hosts=("b",)))
    cluster.network["b"].kill()
    cluster.start_agent("b", {"TOY_MODEL": "other"})
    assert (await tree.event("host_refused", "b")).detail == "its model is 'other'"
    await tree.until(lambda: not cluster.network["b"].pids())
    cluster.start_agent("b")
    await tree.ready("far", 1)
    await tree.close()

    cluster.launch(tree.toy("far", hosts=("c",)), wanted="ours")
    cluster.start_agent("c")
    with pytest.raises(ClusterError, match=r"^the host c cannot join: its model is ''$"):
        await tree.ended()


async def test_an_actor_that_cannot_start_ends_a_first_start_and_not_a_tree_that_went_on(cluster):
    tree = cluster.tree
    tree.touch("broken")
    far = tree.toy("far", "refuse_if", "broken", hosts=("b",))
    cluster.launch(tree.toy("near", hosts=("b", "a")), far)
    cluster.hosts.lose("b", "its Ray node is dead")
    await tree.ready("near")
    cluster.start_agent("b")
    verdict = await tree.event("verdict", "far")
    assert (verdict.reason, verdict.detail) == ("crashed", "the model is missing")
    (tree.folder / "broken").unlink()
    await tree.until(tree.supervisor.all_ready.is_set)
    assert tree.incarnations()["near"] == 0
    await tree.close()

    tree.touch("broken")
    cluster.launch(dataclasses.replace(far, hosts=("c",)))
    cluster.start_agent("c")
    with pytest.raises(StartRefused, match=r"^far cannot start: the model is missing$"):
        await tree.ended()


async def test_an_agent_without_the_secret_is_not_heard_and_gives_up(cluster):
    tree = cluster.tree
    cluster.launch(tree.toy("far", hosts=("b",)))
    cluster.start_agent("b", secret=os.urandom(32))
    await tree.until(lambda: not cluster.network["b"].pids())
    assert not tree.supervisor.events.latest


async def test_an_actor_on_a_card_here_waits_for_the_cards_that_were_reserved(cluster):
    tree, spawned = cluster.tree, dataclasses.replace(TOYS, spawn=True)
    on_card = tree.toy("on-card", devices=("cuda:0",), environment=spawned)
    cluster.launch(tree.toy("plain"), on_card, own_agent=True)
    await tree.ready("plain")
    assert tree.journal("on-card") == []
    cluster.start_agent("a", {"CUDA_VISIBLE_DEVICES": "5"})
    await tree.ready("on-card")
    assert await tree.call("on-card", "variable", "CUDA_VISIBLE_DEVICES") == "5"


async def test_another_hosts_fork_server_is_listed_and_replaced_and_goes_with_its_host(cluster):
    def on_b():
        return [status for host, status in tree.supervisor.auxiliaries.by_host() if host == "b"]

    tree = await linked(cluster)
    [server] = on_b()
    assert (server.kind, server.owner, server.state) == ("fork_server", "agent-b", "ready")
    os.kill(server.pid, SIGSTOP)
    assert (await tree.event("auxiliary_lost", server.name)).reason == "silent"
    await tree.until(lambda: [(each.state, each.restarts) for each in on_b()] == [("ready", 1)])
    cluster.network["b"].kill()
    await tree.until(lambda: not on_b())


async def test_a_host_that_cannot_serve_another_generation_says_so_and_keeps_its_actors(cluster):
    tree = await linked(cluster)
    spec = tree.supervisor.registry.specs["far"]
    with pytest.raises(LaunchError, match="the host b cannot serve it: its model is ''"):
        await ProvisionedHosts(cluster.hosts, ToyProvision("another")).provide([spec])
    await ProvisionedHosts(cluster.hosts, ToyProvision()).provide([spec])
    assert await tree.call("far", "variable", "FACTS") == "found there"
    assert tree.incarnations() == {"near": 0, "far": 0}

    cluster.agents["b"].kill()
    await tree.event("host_lost", "b")
    with pytest.raises(LaunchError, match="far cannot start, since its host b is out of reach"):
        await ProvisionedHosts(cluster.hosts, ToyProvision()).provide([spec])
