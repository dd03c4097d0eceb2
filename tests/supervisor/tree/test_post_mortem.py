import errno
import json
from pathlib import Path
from signal import SIGKILL

import pytest

from supervisor.telemetry import incidents
from supervisor.telemetry.incidents import Incidents
from supervisor.tree import incarnation_runner
from supervisor.tree.post_mortem import Devices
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
    process = tree.latest["a"].process
    kill, process.kill = process.kill, lambda: None
    try:
        tree.cast("b", "accuse", "a")
        assert f"pid {process.pid} lives on" in (await tree.event("unkillable", "a")).detail
        await tree.noted("b#0 Up a#1")
        assert "b#0 Reaped a#0" not in tree.journal()
    finally:
        kill()
    await tree.noted("b#0 Reaped a#0")


async def test_a_full_disk_is_reported_once_and_leaves_nothing_behind(tree, monkeypatch):
    attempts = []

    def write_to_a_full_disk(path, data):
        path.touch()
        attempts.append(path)
        raise OSError(errno.ENOSPC, "No space left on device")

    await tree.start(tree.toy("a"), incidents=recorder(tree))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_to_a_full_disk)
        for incarnation in (1, 2, 3):
            tree.signal("a", SIGKILL)
            await tree.ready("a", incarnation)
        await tree.until(lambda: len(attempts) == 3)
    tree.signal("a", SIGKILL)
    event = await tree.event("incident", "a")

    [lost] = tree.events("incident_lost")
    assert "No space left on device" in lost.detail
    assert [*map(str, (tree.folder / "incidents").iterdir())] == [event.detail]


async def test_a_bug_in_a_task_that_only_informs_is_an_event_and_the_tree_goes_on(tree):
    class BrokenCards(Cards):
        def log_tail(self, host, device, pid):
            raise KeyError("a bug")

    runs = []

    async def history():
        runs.append(1)
        if len(runs) == 1:
            raise ValueError("another")

    toy = tree.toy("a", devices=("npu:0",))
    await tree.start(toy, devices=BrokenCards(), incidents=recorder(tree))
    tree.supervisor.tasks.permanent("the history", history)
    tree.signal("a", SIGKILL)
    await tree.until(lambda: len(runs) == 2 and len(tree.events("task_failed")) == 2)
    await tree.ready("a", 1)

    first, second = tree.events("task_failed")
    assert first.detail == "the history: ValueError: another"
    assert second.detail == "an incident: KeyError: 'a bug'"
    assert "in log_tail" in second.stack
    assert not tree.running.done()
