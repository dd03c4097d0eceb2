import json
from signal import SIGKILL

import pytest

from supervisor.telemetry import incidents
from supervisor.telemetry.incidents import Incidents
from supervisor.telemetry.post_mortem import Devices
from supervisor.tree import incarnation_runner
from supervisor.tree.spec import GroupSpec
from supervisor.tree.supervisor import GaveUp


class Cards(Devices):
    def is_memory_fault(self, cause):
        return "a toy broke" in cause

    def health(self, host, device):
        return f"{device} is unwell"

    def log_tail(self, host, device, pid):
        return f"{device} ran {pid}"


def written(tree):
    return sorted((tree.folder / "incidents").glob("*Z-*"))


def recorder(tree, most=10):
    return Incidents(tree.folder / "incidents", most, {"conf.toml": "the conf"})


async def test_a_verdict_on_a_member_leaves_one_folder_with_the_whole_groups_stacks_and_logs(tree):
    ranks = (tree.toy(name, devices=(f"npu:{card}",)) for card, name in enumerate("ab"))
    group = GroupSpec("group", "one_for_all", tuple(ranks))
    await tree.start(group, devices=Cards(), incidents=recorder(tree))
    pid = tree.pid("b")
    tree.cast("b", "work", "hang_in_layer")
    await tree.noted("b#0 hanging")
    tree.cast("a", "raise_error")
    event = await tree.event("incident", "a")

    [folder] = written(tree)
    assert event.detail == str(folder)
    files = {file.name: file.read_text() for file in folder.iterdir()}
    guilty, sibling = files["stacks.txt"].split("=== b\n")
    assert "in raise_error" in guilty and "in hang_in_layer" in sibling
    assert (files["device-b.log"], files["conf.toml"]) == (f"npu:1 ran {pid}", "the conf")
    verdict = json.loads(files["verdict.json"])
    assert verdict["detail"] == "ValueError: a toy broke"
    assert verdict["actors"][1]["threads_at_work"][-1]["where"] == "layer 17"


async def test_the_verdict_that_ends_the_tree_is_on_disk_when_it_has_ended(tree):
    await tree.start(tree.toy("a", vital=True), max_restarts=0, incidents=recorder(tree))
    tree.signal("a", SIGKILL)
    with pytest.raises(GaveUp):
        await tree.ended()
    [folder] = written(tree)
    assert "killed by SIGKILL" in (folder / "verdict.json").read_text()


async def test_an_incident_that_cannot_be_written_is_an_event_and_holds_up_no_restart(tree):
    await tree.start(tree.toy("a"), incidents=recorder(tree))
    (tree.folder / "incidents").rmdir()
    tree.touch("incidents")
    tree.signal("a", SIGKILL)
    await tree.ready("a", 1)
    assert "not written" in (await tree.event("incident_lost", "a")).detail


def test_incidents_are_bounded_in_number_and_size_and_nothing_else_is_removed(tmp_path):
    (tmp_path / "0-notes").mkdir()
    for time in range(5):  # each as a server of its own
        last = Incidents(tmp_path, 2, {}).write(time, "a", {"big": "é" * incidents.MAX_FILE_BYTES})
    assert sorted(each.name for each in tmp_path.iterdir()) == [
        *("0-notes", "19700101T000003.000000Z-a", "19700101T000004.000000Z-a")
    ]
    assert (last / "big").stat().st_size == incidents.MAX_FILE_BYTES


async def test_a_cards_second_memory_fault_fails_its_replica_for_good(tree):
    toys = (tree.toy(name, devices=(f"npu:{card}",)) for card, name in enumerate("ab"))
    await tree.start(GroupSpec("stage", "one_for_one", tuple(toys), vital=True), devices=Cards())
    tree.cast("a", "raise_error")
    tree.cast("b", "raise_error")
    await tree.ready("a", 1)
    tree.signal("a", SIGKILL)
    await tree.ready("a", 2)
    tree.cast("a", "raise_error")

    assert (await tree.event("failed", "a")).detail == (
        "is on a card that has had 2 memory faults: npu:0 is unwell; "
        "it stays so until it is started"
    )
    assert (tree.supervisor.state("a"), tree.supervisor.policy.due(1e9)) == ("failed", [])

    await tree.ready("b", 1)
    tree.cast("b", "raise_error")
    with pytest.raises(GaveUp, match="npu:1 is unwell"):
        await tree.ended()


async def test_a_process_that_outlives_sigkill_is_reported_and_keeps_its_pins_until_it_dies(
    tree, monkeypatch
):
    monkeypatch.setattr(incarnation_runner, "KILL_S", 0.1)
    await tree.start(tree.toy("a"), tree.toy("b", monitors=("a",)))
    await tree.noted("b#0 Up a#0")
    process = tree.supervisor.incarnations["a"].process
    kill, process.kill = process.kill, lambda: None
    try:
        tree.cast("b", "accuse", "a")
        assert f"pid {process.pid} lives on" in (await tree.event("unkillable", "a")).detail
        await tree.noted("b#0 Up a#1")
        assert "b#0 Reaped a#0" not in tree.journal()
    finally:
        kill()
    await tree.noted("b#0 Reaped a#0")
