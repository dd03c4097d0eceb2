"""Owners, their dependents and standbys, over toys. Each `keeper` has the card of its number."""

import os
from signal import SIGKILL, SIGSEGV

from supervisor.admin.entries import describe
from supervisor.tree.post_mortem import Devices
from supervisor.tree.reconfigure import Changes
from supervisor.tree.spec import GroupSpec
from tests.supervisor.tree.test_reconfigure import Toys, ended


class Cards(Devices):
    def is_memory_fault(self, cause):
        return "a toy broke" in cause


async def start(tree, *, standby=False, **options):
    """`lone` is on card 0, `other` on card 1, and the group `pair` on cards 0 and 2."""

    def worker(name, card, **more):
        return tree.toy(name, devices=(f"npu:{card}",), role="work", **more)

    keepers = [tree.toy(f"keeper-{card}", devices=(f"npu:{card}",)) for card in range(3)]
    ranks = (
        worker("pair.a", 0, monitors=("pair",), standby=standby),
        worker("pair.b", 2, standby=standby),
    )
    replicas = (worker("lone", 0), worker("other", 1), GroupSpec("pair", "one_for_all", ranks))
    nested = (*keepers, GroupSpec("works", "one_for_one", replicas))
    boss = tree.toy("boss", monitors=("pair",))
    await tree.start(boss, GroupSpec("workers", "rest_for_one", nested), devices=Cards(), **options)


def restarted(tree):
    return {name for name, entry in describe(tree.supervisor).items() if entry.restarts}


def standbys(tree):
    entries = describe(tree.supervisor).values()
    return {each.name: each.pid for each in entries if each.state == "standby"}


async def test_an_owner_takes_along_only_those_on_its_card_and_they_are_not_charged(tree):
    await start(tree, max_restarts=1)
    tree.signal("lone", SIGKILL)
    await tree.ready("lone", 1)
    assert restarted(tree) == {"lone"}

    tree.signal("keeper-0", SIGKILL)
    await tree.ready("lone", 2)
    await tree.ready("pair.a", 1)
    await tree.ready("pair.b", 1)
    assert restarted(tree) == {"keeper-0", "lone", "pair.a", "pair.b"}
    assert not tree.events("failed")
    last = tree.supervisor.last_exits["pair.b"]
    assert (last.reason, last.detail.partition(":")[0]) == ("sibling", "keeper-0")
    journal = tree.journal()
    assert journal.index("keeper-0#1 started") < journal.index("lone#2 starting")


async def test_a_successor_keeps_the_lineage_and_a_planned_one_begins_another(tree):
    await start(tree)
    changes = Changes(tree.supervisor, Toys(tree, 0, False), drain_s=300)
    first, _ = await tree.call("other", "inheritance")
    tree.signal("other", SIGKILL)
    await tree.ready("other", 1)
    assert await tree.call("other", "inheritance") == [first, True]

    assert await ended(changes.restart("other")) is None
    second, _ = await tree.call("other", "inheritance")
    tree.supervisor.start_due()
    wanted = await tree.call("keeper-1", "wanted")
    assert first < second <= wanted["newest"]
    assert ({first, second} & {*wanted["lineages"]}, wanted["names"]) == ({second}, ["other"])

    assert await ended(changes.stop("other")) is None
    tree.supervisor.start_due()
    wanted = await tree.call("keeper-1", "wanted")
    assert (second in wanted["lineages"], wanted["names"]) == (False, [])


async def test_an_owner_is_replaced_when_its_memory_may_be_the_cause(tree):
    await start(tree)
    await tree.call("other", "implicate", "it died before its first step")
    tree.signal("other", SIGKILL)  # from outside, so not the memory's doing
    await tree.ready("other", 1)
    assert restarted(tree) == {"other"}

    await tree.call("other", "implicate", "it died before its first step")
    tree.signal("other", SIGSEGV)
    await tree.ready("keeper-1", 1)
    assert tree.supervisor.last_exits["keeper-1"].detail == "other: it died before its first step"

    tree.cast("pair.b", "raise_error")
    await tree.ready("pair.b", 1)
    assert restarted(tree) == {"other", "keeper-1", "keeper-2", "pair.a", "pair.b"}


async def test_a_standby_takes_over_once_its_predecessor_is_reaped(tree):
    await start(tree, standby=True)
    waiting = await tree.until(lambda: len(found := standbys(tree)) == 2 and found)
    await tree.noted("pair.a#1 Up pair.b#1")
    assert "Up pair.a#1" not in tree.journal("boss#0 ")
    assert "Up pair.b#0" not in tree.journal("pair.a#1 ")

    os.kill(describe(tree.supervisor)["pair.b"].pid, SIGKILL)
    await tree.noted("boss#0 Up pair.a#1")
    heard = tree.journal("boss#0 ")
    assert heard.index("Reaped pair.a#0") < heard.index("Up pair.a#1")
    assert heard.index("Reaped pair.b#0") < heard.index("Up pair.a#1")
    entries = describe(tree.supervisor)
    assert {f"{name}.standby": entries[name].pid for name in ("pair.a", "pair.b")} == waiting

    # A standby's own death costs the replica nothing, and it is replaced.
    await tree.until(lambda: len(standbys(tree)) == 2)
    os.kill(standbys(tree)["pair.b.standby"], SIGKILL)
    await tree.event("verdict", "pair.a.standby")
    await tree.until(lambda: len(standbys(tree)) == 2)
    assert [describe(tree.supervisor)[name].pid for name in ("pair.a", "pair.b")] == [
        *waiting.values()
    ]
    assert sum(line.startswith("Down") for line in tree.journal("boss#0 ")) == 2
