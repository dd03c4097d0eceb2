import os
import subprocess
import sys
from pathlib import Path

import pytest

import supervisor
from supervisor.runtime.progress import LANES, LaneState, Page

WRITER = """
import itertools, sys
from supervisor.runtime.progress import Page
lane = Page(int(sys.argv[1])).lane(1)
print(flush=True)
for tick in itertools.count(1):
    lane.expect(tick / 1000)
"""


@pytest.fixture
def fd():
    fd = os.memfd_create("page")
    yield fd
    os.close(fd)


def test_another_mapping_shows_the_heartbeats_and_each_lane_apart(fd):
    writer, reader = Page(fd), Page(fd)
    writer.beat()
    lane = writer.lane(LANES - 1)
    lane.expect(1.5, "compile")
    lane.work_on("request-7")
    lane.tick("a rather long name")
    lane.tick("layer 3")

    vitals = reader.read()
    assert vitals.heartbeats == 1
    assert vitals.lanes[-1] == LaneState(3, 1.5, "layer 3", "compile", "request-7")
    assert set(vitals.lanes[:-1]) == {LaneState(0, None)}


@pytest.mark.parametrize(("given", "read"), [(None, None), (1e-9, 0.001), (float("inf"), 1e9)])
def test_only_a_withdrawn_promise_reads_as_idle(fd, given, read):
    page = Page(fd)
    page.lane(0).expect(given)
    assert page.read().lanes[0].allowance_s == read


def test_a_long_text_is_cut_and_spoils_no_neighbour(fd):
    page = Page(fd)
    page.lane(0).expect(1, "load")
    page.lane(0).tick("x" + "é" * 100)
    page.lane(0).work_on("y" * 100)

    lane = page.read().lanes[0]
    assert lane.where.startswith("xéé")
    assert (lane.ticks, lane.allowance_s, lane.phase) == (2, 1, "load")


def test_there_is_no_lane_past_the_last(fd):
    with pytest.raises(ValueError, match="at most"):
        Page(fd).lane(LANES)


def test_a_new_allowance_is_never_read_without_the_tick_that_came_with_it(fd):
    page, command = Page(fd), [sys.executable, "-c", WRITER, str(fd)]
    root = Path(supervisor.__file__).parents[1]
    with subprocess.Popen(command, pass_fds=[fd], cwd=root, stdout=subprocess.PIPE) as writer:
        try:
            assert writer.stdout.readline()
            for _ in range(50_000):
                lane = page.read().lanes[1]
                assert round((lane.allowance_s or 0) * 1000) <= lane.ticks
        finally:
            writer.kill()


def test_a_lane_shows_its_last_collective_and_both_ends_of_the_wait_are_progress(fd):
    page = Page(fd)
    page.lane(1).reach(7)
    assert page.read().lanes[1] == LaneState(1, None, collective=7, waiting=True)
    page.lane(1).leave()
    assert page.read().lanes[1] == LaneState(2, None, collective=7, waiting=False)
