import os
import subprocess
import sys
from pathlib import Path

import pytest

import supervisor
from supervisor.runtime.progress import SLOTS, ProgressPage, SlotState

WRITER = """
import itertools, sys
from supervisor.runtime.progress import ProgressPage
slot = ProgressPage(int(sys.argv[1])).slot(1)
print(flush=True)
for tick in itertools.count(1):
    slot.expect(tick / 1000)
"""


@pytest.fixture
def fd():
    fd = os.memfd_create("page")
    yield fd
    os.close(fd)


def test_another_mapping_shows_the_heartbeats_and_each_slot_apart(fd):
    writer, reader = ProgressPage(fd), ProgressPage(fd)
    writer.beat()
    slot = writer.slot(SLOTS - 1)
    slot.expect(1.5, "compile")
    slot.work_on("request-7")
    slot.tick("a rather long name")
    slot.tick("layer 3")

    vitals = reader.read()
    assert vitals.heartbeats == 1
    assert vitals.slots[-1] == SlotState(3, 1.5, "layer 3", "compile", "request-7")
    assert set(vitals.slots[:-1]) == {SlotState(0, None)}


@pytest.mark.parametrize(("given", "read"), [(None, None), (1e-9, 0.001), (float("inf"), 1e9)])
def test_only_a_withdrawn_promise_reads_as_idle(fd, given, read):
    page = ProgressPage(fd)
    page.slot(0).expect(given)
    assert page.read().slots[0].allowance_s == read


def test_a_long_text_is_cut_and_spoils_no_neighbour(fd):
    page = ProgressPage(fd)
    page.slot(0).expect(1, "load")
    page.slot(0).tick("x" + "é" * 100)
    page.slot(0).work_on("y" * 100)

    slot = page.read().slots[0]
    assert slot.where.startswith("xéé")
    assert (slot.ticks, slot.allowance_s, slot.phase) == (2, 1, "load")


def test_there_is_no_slot_past_the_last(fd):
    with pytest.raises(ValueError, match="at most"):
        ProgressPage(fd).slot(SLOTS)


def test_a_new_allowance_is_never_read_without_the_tick_that_came_with_it(fd):
    page, command = ProgressPage(fd), [sys.executable, "-c", WRITER, str(fd)]
    root = Path(supervisor.__file__).parents[1]
    with subprocess.Popen(command, pass_fds=[fd], cwd=root, stdout=subprocess.PIPE) as writer:
        try:
            assert writer.stdout.readline()
            for _ in range(50_000):
                slot = page.read().slots[1]
                assert round((slot.allowance_s or 0) * 1000) <= slot.ticks
        finally:
            writer.kill()


def test_a_slot_shows_its_last_collective_and_both_ends_of_the_wait_are_progress(fd):
    page = ProgressPage(fd)
    page.slot(1).reach(7)
    assert page.read().slots[1] == SlotState(1, None, collective=7, waiting=True)
    page.slot(1).leave()
    assert page.read().slots[1] == SlotState(2, None, collective=7, waiting=False)
