"""Restart, stop, start and scale, over toys. `boss` dispatches to the stage `work`."""

import asyncio
from signal import SIGKILL

import pytest

from supervisor.admin.entries import describe
from supervisor.tree.reconfigure import Changes, Conflict, Impossible
from supervisor.tree.spec import GroupSpec
from tests.supervisor.admin.test_routes import admin
from tests.supervisor.harness import DEADLINE_S


class Toys:
    """A blueprint. A toy starts only while there is no file named `broken`."""

    def __init__(self, tree, count, ranks):
        self.toys, self.counts, self.ranks, self.room = tree, {"work": count}, ranks, True

    def tree(self, counts):
        replicas = tuple(self.replica(f"work-{index}") for index in range(counts["work"]))
        boss = self.toys.toy("boss", role="boss", monitors=("works",), dispatches=True)
        return GroupSpec("root", "one_for_one", (boss, GroupSpec("works", "one_for_one", replicas)))

    def replica(self, name):
        if not self.ranks:
            return self.toys.toy(name, "refuse_if", "broken", role="work")
        first = self.toys.toy(f"{name}.a", "refuse_if", "broken", role="work", monitors=(name,))
        return GroupSpec(name, "one_for_all", (first, self.toys.toy(f"{name}.b", role="work")))

    def adopt(self, counts):
        pass

    def fits(self, counts, doubled):
        return self.room


@pytest.fixture
def staffed(tree):
    async def start(count=1, *, ranks=False, room=True, drain_s=300):
        toys = Toys(tree, count, ranks)
        toys.room = room
        await tree.start(*toys.tree(toys.counts).children)
        return Changes(tree.supervisor, toys, drain_s)

    return start


async def ended(outcome):
    return await asyncio.wait_for(asyncio.shield(outcome), DEADLINE_S)


def heard(tree, who="boss#0"):
    return [line for line in tree.journal(f"{who} ") if line[0].isupper()]


def states(tree):
    return {name: entry.state for name, entry in describe(tree.supervisor).items()}


async def test_a_restart_stops_the_actor_only_once_its_successor_is_up_and_it_is_released(
    tree, staffed
):
    changes, pid = await staffed(), tree.pid("work-0")
    outcome = changes.restart("work-0")
    await tree.noted("boss#0 Leaving work-0#0")
    entry = describe(tree.supervisor)["work-0"]
    assert (entry.state, entry.pid, outcome.done()) == ("draining", pid, False)
    with pytest.raises(Conflict, match="work-0 is still draining"):
        changes.stop("work-0")

    tree.touch("released")
    assert await ended(outcome) is None
    await tree.noted("boss#0 Reaped work-0#0")
    assert heard(tree) == [
        *("Up work-0#0", "Up work-0#1", "Leaving work-0#0"),
        *("Down work-0#0 requested", "Reaped work-0#0"),
    ]
    entry = describe(tree.supervisor)["work-0"]
    assert (entry.state, entry.restarts, entry.last_exit.reason) == ("ready", 1, "requested")
    assert entry.pid != pid


@pytest.mark.parametrize("ranks", [False, True])
async def test_if_the_successor_cannot_start_its_predecessor_stays_and_is_still_supervised(
    tree, staffed, ranks
):
    changes, name = await staffed(ranks=ranks), "work-0.a" if ranks else "work-0"
    pid = tree.pid(name)
    tree.touch("broken")
    assert await ended(changes.restart("work-0")) == (
        "work-0 goes on as it was, since its successor died: the model is missing"
    )
    assert (set(states(tree).values()), tree.pid(name)) == ({"ready"}, pid)
    assert not [line for line in heard(tree) if line.startswith("Leaving")]

    (tree.folder / "broken").unlink()
    tree.signal(name, SIGKILL)
    await tree.ready(name, 2)


async def test_a_group_restarts_as_one_and_its_two_replica_sets_never_hear_of_each_other(
    tree, staffed
):
    changes = await staffed(ranks=True)
    await tree.noted("work-0.a#0 Up work-0.b#0")
    tree.touch("released")
    assert await ended(changes.restart("work-0")) is None

    await tree.noted("work-0.a#1 Up work-0.b#1")
    assert heard(tree, "work-0.a#1") == ["Up work-0.b#1"]
    assert heard(tree, "work-0.a#0") == ["Up work-0.b#0"]
    assert tree.events("verdict") == []


async def test_a_draining_group_that_loses_a_member_goes_down_whole_and_spares_its_successor(
    tree, staffed
):
    changes = await staffed(ranks=True)
    old = tree.latest["work-0.b"].process
    outcome = changes.restart("work-0")
    await tree.noted("boss#0 Leaving work-0.a#0")
    old.kill()

    assert await ended(outcome) is None
    assert [each.reason for each in tree.events("verdict")] == ["crashed", "sibling"]
    assert tree.incarnations() == {"boss": 0, "work-0.a": 1, "work-0.b": 1}


async def test_with_no_room_the_last_replica_needs_force_and_then_goes_first(tree, staffed):
    changes = await staffed(2, room=False)
    tree.touch("released")
    first = changes.restart("work-1")
    with pytest.raises(Conflict, match="work-0 is the last of its stage"):
        changes.restart("work-0")
    assert await ended(first) is None
    assert await ended(changes.stop("work-1")) is None
    assert await ended(changes.restart("work-0", force=True)) is None

    await tree.noted("boss#0 Up work-0#1")
    assert heard(tree)[-3:] == ["Down work-0#0 requested", "Reaped work-0#0", "Up work-0#1"]


async def test_work_that_outlasts_the_drain_is_cut_only_once_another_replica_can_take_it(
    tree, staffed
):
    changes = await staffed(drain_s=0)
    outcome = changes.stop("work-0")
    await tree.noted("boss#0 Leaving work-0#0")
    assert await ended(changes.scale("work", 2)) is None

    assert await ended(outcome) is None
    await tree.noted("boss#0 Down work-0#0 requested")
    assert heard(tree)[1:4] == ["Leaving work-0#0", "Up work-1#0", "Down work-0#0 requested"]


async def test_a_stopped_replica_stays_stopped_until_it_is_started(tree, staffed):
    changes = await staffed()
    tree.touch("released")
    for _ in range(2):
        assert await ended(changes.stop("work-0")) is None
    entry = describe(tree.supervisor)["work-0"]
    assert (entry.state, entry.pid) == ("stopped", None)

    for _ in range(2):
        assert await ended(changes.start("work-0")) is None
    assert (states(tree)["work-0"], tree.incarnations()["work-0"]) == ("ready", 1)


async def test_a_dispatcher_that_restarts_meanwhile_is_told_who_is_leaving(tree, staffed):
    changes = await staffed()
    outcome = changes.restart("work-0")
    await tree.noted("boss#0 Leaving work-0#0")
    own = changes.restart("boss")
    await tree.noted("boss#0 Leaving boss#0")
    await tree.noted("boss#1 Up work-0#1")
    assert heard(tree, "boss#1") == ["Up work-0#0", "Leaving work-0#0", "Up work-0#1"]

    tree.touch("released")
    assert [await ended(outcome), await ended(own)] == [None, None]


async def test_replicas_that_are_scaled_away_vanish_and_their_counts_stay(tree, staffed):
    changes, supervisor = await staffed(), tree.supervisor
    tree.touch("released")
    assert await ended(changes.scale("work", 3)) is None
    await tree.until(lambda: supervisor.census().totals["work"] == {"toys": 3})
    outcome = changes.scale("work", 1)
    assert supervisor.census().replicas == {"work": 1}
    with pytest.raises(Conflict, match="work-1 is still draining"):
        changes.scale("work", 4)

    assert await ended(outcome) is None
    assert states(tree) == {"boss": "ready", "work-0": "ready"}
    assert supervisor.census().totals["work"] == {"toys": 3}
    assert len(tree.processes()) == 3  # and the fork server

    assert await ended(changes.scale("work", 2)) is None
    await tree.noted("boss#0 Up work-1#1")
    entry = describe(supervisor)["work-1"]
    assert (entry.restarts, entry.last_exit) == (0, None)


async def test_a_new_replica_that_can_never_start_fails_alone(tree, staffed):
    changes = await staffed()
    tree.touch("broken")
    failure = await ended(changes.scale("work", 2))
    assert failure == "work-1 has failed to start: the model is missing"
    assert tree.supervisor.census().starting == []  # so no later API's readiness waits for it
    assert states(tree) == {"boss": "ready", "work-0": "ready", "work-1": "failed"}

    (tree.folder / "broken").unlink()
    assert await ended(changes.start("work-1")) is None


async def test_a_scale_that_is_refused_changes_nothing(tree, staffed):
    changes = await staffed(room=False)
    with pytest.raises(Conflict, match="no room for 2 work replicas"):
        changes.scale("work", 2)
    with pytest.raises(Impossible, match="the stages are work; not 'boss'"):
        changes.scale("boss", 2)
    assert (list(states(tree)), tree.events("change")) == (["boss", "work-0"], [])


async def test_scaling_away_the_only_replica_that_serves_needs_force(tree, staffed):
    changes = await staffed(2)
    tree.touch("released")
    assert await ended(changes.stop("work-0")) is None
    with pytest.raises(Conflict, match="no work replica that would stay is ready"):
        changes.scale("work", 1)
    assert states(tree)["work-1"] == "ready"
    assert await ended(changes.scale("work", 1, force=True)) is None


async def test_an_actor_that_serves_its_own_host_has_no_stand_in(tree):
    toys = Toys(tree, 2, ranks=False)
    await tree.start(*toys.tree(toys.counts).children)
    toys.counts, toys.room = {}, False
    with pytest.raises(Conflict, match="work-0 is the last of its stage"):
        Changes(tree.supervisor, toys, 300).restart("work-0")


async def test_a_successor_that_comes_up_during_the_last_drain_is_drained_too(tree, staffed):
    outcome = (await staffed()).restart("boss")
    drain = asyncio.create_task(tree.supervisor.drain(300))
    await tree.noted("boss#1 draining")
    for name in ("boss#0", "work-0#0"):
        await tree.noted(f"{name} draining")
    tree.touch("released")
    assert await ended(outcome) is None
    tree.signal("work-0", SIGKILL)
    await tree.noted("work-0#1 draining")
    assert not drain.done()  # though all that it began with have gone

    tree.touch("drained")
    await tree.until(drain.done)


async def test_a_stop_of_the_tree_during_a_change_ends_it_and_leaves_no_process(tree, staffed):
    outcome = (await staffed()).restart("work-0")
    await tree.noted("boss#0 Leaving work-0#0")
    tree.supervisor.stop()
    await tree.ended()
    assert (await ended(outcome), tree.processes()) == ("the server stopped", set())


async def test_the_port_answers_202_while_a_change_goes_on_and_says_why_one_is_refused(
    tree, staffed, monkeypatch
):
    monkeypatch.setattr("supervisor.admin.controls._PATIENCE_S", 0.01)
    changes = await staffed(room=False)
    async with admin(tree, changes=changes) as request:
        status, body = await request("POST", "actors/work-0/restart")
        assert (status, body["error"]["code"]) == (409, "last_replica")
        answer = await request("POST", "actors/work-0/restart", json={"force": True})
        assert answer == (202, {"replica": "work-0", "done": False})
        tree.touch("released")
        await tree.ready("work-0", 1)

        tree.touch("broken")
        forced = {"force": True, "wait": True}
        status, body = await request("POST", "actors/work-0/restart", json=forced)
        assert (status, body["error"]["code"]) == (503, "change_failed")
