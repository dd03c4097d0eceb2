"""Watchdogs and their group's Lockstep, on a virtual clock and with the default time-outs."""

from dataclasses import replace
from signal import SIGKILL

import pytest

from supervisor.health.collective_watchdog import CollectiveWatchdog
from supervisor.health.watchdog import Usage
from supervisor.tree.spec import ActorSpec, GroupSpec, Timeouts
from tests.supervisor.health.test_watchdog import ASLEEP, LOOK_S, LOOP, WORKER, Watched


class Group:
    """`a` and `b` wait in collective 8, and `c` has left collective 7."""

    def __init__(self, **options):
        self.members = {name: Watched(**options) for name in "abc"}
        specs = tuple(ActorSpec(name, "") for name in self.members)
        self.collective_watchdog = CollectiveWatchdog(GroupSpec("group", "one_for_all", specs))
        self.put("ab", 8, waiting=True)
        self.put("c", 7)

    def put(self, names, collective, *, waiting=False, allowance_s=3, phase=""):
        for member in map(self.members.get, names):
            member.expect(WORKER, allowance_s, phase)
            slot = member.slots[WORKER]
            member.slots[WORKER] = replace(slot, collective=collective, waiting=waiting)

    def run(self, seconds, **c):
        """The first verdicts within `seconds`. The options are for `c`."""
        for _ in range(round(seconds / LOOK_S)):
            verdicts = {
                name: member.run(LOOK_S, **c if name == "c" else {})
                for name, member in self.members.items()
            }
            progress_by_rank = {
                name: member.watchdog.rank_progress for name, member in self.members.items()
            }
            verdicts |= self.collective_watchdog.observe(progress_by_rank, verdicts)
            if found := {name: verdict for name, verdict in verdicts.items() if verdict}:
                return found
        return {}


def only(verdicts):
    [(name, verdict)] = verdicts.items()
    return "group" if verdict.on_group else name, verdict.detail


def test_waiting_for_a_peer_that_moves_however_slowly_is_no_stall():
    group = Group()
    for _ in range(40):
        assert group.run(2.75) == {}
        assert group.run(LOOK_S, ticks=(LOOP, WORKER)) == {}
    assert group.members["a"].watchdog.longest_progress_gap_s == 0


def test_a_member_that_hangs_in_its_own_work_is_blamed_and_its_waiters_are_not():
    group = Group()
    assert group.run(3) == {}
    assert only(group.run(LOOK_S)) == ("c", "no progress for 3.0 s in layer 9")


def test_a_member_that_never_sets_out_is_blamed():
    group = Group()
    group.put("c", 7, allowance_s=None)
    assert group.run(3) == {}
    detail = "no progress for 3.0 s short of collective 8, where others wait"
    assert only(group.run(LOOK_S)) == ("c", detail)


@pytest.mark.parametrize(("collective", "waiting"), [(8, True), (7, False)])
def test_a_member_that_stays_in_a_collective_that_the_others_left_is_blamed(collective, waiting):
    group = Group()
    group.put("ab", collective, waiting=waiting, allowance_s=3 if waiting else None)
    group.put("c", 7, waiting=True)
    assert only(group.run(4)) == ("c", "no progress for 3.0 s in collective 7, after layer 9")


def test_a_tie_is_the_groups():
    group = Group()
    group.put("c", 8, waiting=True)
    name, detail = only(group.run(4))
    assert (name, detail.partition("; ")[2]) == ("group", "a, b, c are equally far")


def test_a_member_that_is_frozen_in_a_collective_is_no_tie_however_long_it_may_be_silent():
    group = Group()
    group.members["c"].watchdog._timeouts = Timeouts(heartbeat_timeout_s=10)
    group.put("c", 8, waiting=True)
    assert only(group.run(11, beats=False, ticks=())) == ("c", "no heartbeat for 10.0 s")


def test_a_member_that_gets_no_cpu_is_not_blamed_until_it_has_had_its_chance():
    group = Group()
    group.put("c", 7, allowance_s=None)
    assert group.run(60, usage=Usage(cpu_share=0)) == {}
    assert only(group.run(4, usage=ASLEEP))[0] == "c"


def test_a_member_that_is_loading_has_that_phases_allowance_and_so_have_its_waiters():
    group = Group(ready=False)
    group.put("ab", 1, waiting=True, allowance_s=120, phase="load")
    group.put("c", 0, allowance_s=120, phase="load")
    for _ in range(3):
        assert group.run(100, ticks=()) == {}
        assert group.run(LOOK_S, ticks=(WORKER,)) == {}
    assert only(group.run(121, ticks=()))[0] == "c"


def test_an_idle_group_is_never_stalled():
    group = Group()
    group.put("abc", 8, allowance_s=None)
    assert group.run(60) == {}


# With real processes.


@pytest.fixture
async def pair(tree):
    timeouts = Timeouts(0.05, 300, 1, 300, 300, 300)
    group = GroupSpec("pair", "one_for_all", tuple(tree.toy(n, timeouts=timeouts) for n in "ab"))
    await tree.start(group, tree.toy("z", monitors=("a",)))
    return tree


async def exits(tree):
    for name in "ab":
        await tree.ready(name, 1)
    assert tree.incarnations()["z"] == 0
    return [tree.supervisor.last_exits[name] for name in "ab"]


async def test_a_verdict_on_the_group_names_it_and_keeps_every_members_stack(pair):
    for name in "ab":
        pair.cast(name, "attend", None)
    for exit in await exits(pair):
        assert (exit.reason, exit.detail[:17]) == ("stalled", "pair: no progress")
        assert "in attend_for_ever" in exit.stack


async def test_a_member_whose_collective_breaks_ends_as_the_sibling_of_the_one_that_died(pair):
    pair.cast("a", "attend", "connection reset")
    await pair.noted("a#0 attending")
    pair.signal("b", SIGKILL)
    a, b = await exits(pair)
    assert (a.reason, a.detail, b.reason) == ("sibling", "b: killed by SIGKILL", "crashed")


async def test_a_collective_that_breaks_while_all_live_restarts_the_group(pair):
    pair.cast("a", "strand", "connection reset")
    for exit in await exits(pair):
        assert (exit.reason, exit.detail) == ("unreachable", "pair: a: connection reset")
