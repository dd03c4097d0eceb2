from signal import SIGKILL, SIGSTOP

import pytest

from supervisor.ipc.messages import Down
from supervisor.tree.spec import GroupSpec


@pytest.fixture
async def pair(tree):
    """`a` has a link to `b`'s mailbox, and each monitors the other."""
    await tree.start(tree.toy("a", monitors=("b",)), tree.toy("b", monitors=("a",)))
    await tree.noted("a#0 Up b#0")
    tree.cast("a", "ping", "b", "hello")
    await tree.noted("a#0 echoed hello")
    return tree


def notices(tree, who):
    return [line for line in tree.journal(f"{who} ") if line[0].isupper()]


async def test_a_monitor_hears_up_down_and_reaped_in_order_for_each_incarnation(tree):
    group = GroupSpec("group", "one_for_one", (tree.toy("a"),))
    await tree.start(group, tree.toy("other"), tree.toy("monitor", monitors=("group",)))
    for incarnation in (1, 2):
        tree.signal("a", SIGKILL)
        await tree.ready("a", incarnation)
    await tree.noted("monitor#0 Up a#2")

    assert notices(tree, "monitor#0") == [
        *("Up a#0", "Down a#0 crashed", "Reaped a#0"),
        *("Up a#1", "Down a#1 crashed", "Reaped a#1"),
        "Up a#2",
    ]
    assert notices(tree, "other#0") == []


async def test_a_monitor_that_starts_late_hears_only_the_latest_news(tree):
    tree.launch(tree.toy("a"), tree.toy("late", monitors=("a",), needs="go"))
    await tree.ready("a")
    tree.signal("a", SIGKILL)
    await tree.ready("a", 1)
    tree.supervisor.provide("go")

    await tree.noted("late#0 Up a#1")
    assert notices(tree, "late#0") == ["Up a#1"]


async def test_a_down_names_what_the_actor_was_working_on(pair):
    await pair.call("a", "await_verdicts")
    pair.cast("b", "work", "hang_in_layer", 0, None, "request-7")
    await pair.noted("b#0 hanging")
    pair.signal("b", SIGKILL)
    await pair.noted("a#0 Down b#0 crashed request-7")


async def test_a_message_comes_with_its_sender_and_one_that_raises_crashes_the_receiver(pair):
    assert "b#0 got hello from a#0" in pair.journal()
    await pair.call("a", "await_verdicts")
    pair.cast("a", "ping", "b", "poison")
    await pair.ready("b", 1)

    assert pair.events("verdict", "a") == []
    assert pair.supervisor.last_exits["b"].detail == "KeyError: 'poisoned'"


@pytest.mark.parametrize("link", ["old", "new"])
async def test_a_message_from_an_incarnation_that_was_declared_down_is_dropped(tree, link):
    await tree.start(tree.toy("a", monitors=("b",)), tree.toy("b"))
    await tree.noted("a#0 Up b#0")
    if link == "old":
        tree.cast("a", "ping", "b", "hello")
        await tree.noted("a#0 echoed hello")
    # Only `b` is told, which holds open the moment between a verdict and the kill.
    incarnations = tree.latest
    incarnations["b"].tell(Down(incarnations["a"].who, "actor", "stalled", ""))
    await tree.noted("b#0 Down a#0 stalled")
    tree.cast("a", "ping", "b", "late")

    await tree.until(lambda: tree.events("verdict") or "b#0 got late from a#0" in tree.journal())
    assert "b#0 got late from a#0" not in tree.journal()


@pytest.mark.parametrize("way", ["cut", "send_a_pong"])
async def test_a_link_that_breaks_between_live_actors_restarts_the_one_that_was_called(pair, way):
    await pair.call("a", way, "b")
    await pair.noted("a#0 Up b#1")

    assert notices(pair, "a#0") == ["Up b#0", "Down b#0 unreachable", "Reaped b#0", "Up b#1"]
    assert pair.supervisor.last_exits["b"].detail.startswith("its link with a broke")
    assert [line for line in pair.journal("b#0 ") if "got" in line] == ["got hello from a#0"]


async def test_an_accusation_is_a_verdict_with_stacks_even_on_a_frozen_actor(pair):
    pair.signal("b", SIGSTOP)
    pair.cast("a", "accuse", "b")
    await pair.ready("b", 1)

    exit = pair.supervisor.last_exits["b"]
    assert (exit.reason, exit.detail) == ("stalled", "lost requests")
    assert "most recent call first" in exit.stack
