"""Workers taking turns at the cores, with threads for workers."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from npu.backends.cpu import core_sharing
from npu.backends.cpu.core_sharing import Board, Claim, CoreSharing, TimeSlice, next_up
from npu.config.spec import read_spec
from npu.platform.preload import preload

NOW = 100.0


def claim(asked, decodes=False, seen=NOW):
    return Claim(asked, seen, decodes)


@pytest.mark.parametrize(
    ("leaving", "others", "expected"),
    [
        (claim(1), [Claim(), Claim()], -1),
        (claim(1), [claim(3), claim(2)], 2),
        (claim(1), [claim(2), claim(4, decodes=True), claim(3, decodes=True)], 3),
        (claim(1, decodes=True), [claim(3, decodes=True), claim(2)], 2),
        (claim(1), [claim(2, decodes=True, seen=NOW - 1), claim(3)], 2),
    ],
    ids=["alone", "longest waiting", "decode first", "but not for ever", "nor a silent worker"],
)
def test_who_is_next(leaving, others, expected):
    assert next_up([leaving, *others], 0, NOW) == expected


def until(condition, meanwhile=lambda: None):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        meanwhile()
        time.sleep(0.001)


@pytest.fixture
def board(monkeypatch):
    """On which nothing times out, unless a test says so."""
    monkeypatch.setattr(core_sharing, "_STALE_S", 60)
    monkeypatch.setattr(core_sharing, "_LONGEST_WAIT_S", 60)
    return Board.shared()


def step(board, done, name, kind=TimeSlice.BRIEF, tick=len):
    with CoreSharing(tick, board).take(kind):
        done.append(name)


def test_long_work_lets_decode_in_first_and_waiting_workers_tick(board):
    encoder, done, ticks = CoreSharing(len, board), [], {"prefill": [], "decode": []}
    with ThreadPoolExecutor() as pool, encoder.take(TimeSlice.BRIEF):
        for name, own in ticks.items():
            kind = TimeSlice.DECODE if name == "decode" else TimeSlice.BULK
            pool.submit(step, board, done, name, kind, own.append)
            until(own.__len__)
        assert not done
        until(lambda: done, lambda: encoder.tick("layer"))
        assert done == ["decode", "prefill"]
    assert ticks["decode"][0] == "its turn at the cores"
    assert board.holder == -1


@pytest.mark.parametrize(
    ("sequences", "tokens", "decode_s", "lets_decode_in_after_s"),
    [
        pytest.param(2, 170, 0.005, 0.09, id="two short prompts"),
        pytest.param(3, 384, 0.01, 0.3, id="a backlog"),
        pytest.param(1, 256, 0.01, 0.3, id="a long prompt"),
        pytest.param(300, 300, 0.1, 0.2, id="another replica's decode step"),
        pytest.param(2, 96, 0.05, 0.6, id="prompts of a large model"),
        pytest.param(2, 96, 0.2, 0.95, id="but under the longest wait"),
    ],
)
def test_a_turn_lasts_as_long_as_its_work_deserves(
    board, monkeypatch, sequences, tokens, decode_s, lets_decode_in_after_s
):
    clock = SimpleNamespace(monotonic=lambda: NOW - decode_s)
    monkeypatch.setattr(core_sharing, "time", clock)
    with CoreSharing(len, board).take(TimeSlice.DECODE):
        clock.monotonic = NOW.__float__
    worker, done, ticks = CoreSharing(len, board), [], []
    with ThreadPoolExecutor() as pool, worker.take(TimeSlice.of_step(sequences, tokens)):
        pool.submit(step, board, done, "decode", TimeSlice.DECODE, ticks.append)
        until(ticks.__len__)
        for offset_s, expected in ((-0.01, []), (0.01, ["decode"])):
            clock.monotonic = (NOW + lets_decode_in_after_s + offset_s).__float__
            worker.tick("layer")
            assert done == expected


def test_a_step_that_fails_gives_the_cores_back(board):
    with pytest.raises(KeyError), CoreSharing(len, board).take(TimeSlice.DECODE):
        raise KeyError
    assert board.holder == -1
    assert not any(each.seen for each in board.claims)


@pytest.mark.parametrize("bound", ["_STALE_S", "_LONGEST_WAIT_S"])
def test_a_worker_that_hangs_in_its_turn_holds_nobody_up_for_long(board, monkeypatch, bound):
    done = []
    with CoreSharing(len, board).take(TimeSlice.BRIEF):
        monkeypatch.setattr(core_sharing, bound, 0.1)
        other = threading.Thread(target=step, args=(board, done, "other"), daemon=True)
        other.start()
        until(lambda: done)


def test_a_worker_for_which_the_board_has_no_room_just_runs(board):
    for each in board.claims:
        each.seen = time.monotonic()
    board.holder, done = 0, []
    step(board, done, "one too many")
    assert (done, board.holder) == (["one too many"], 0)


FORKED = """
import importlib, os, sys
for module in sys.argv[1:]:
    importlib.import_module(module)
board = sys.modules["npu.backends.cpu.core_sharing"]._BOARD
if os.fork() == 0:
    board.holder = 7
    os._exit(0)
os.wait()
print(board.holder)
"""


def test_the_workers_of_a_fork_server_share_a_board(tiny_llama):
    command = [sys.executable, "-c", FORKED, *preload(read_spec(tiny_llama))]
    assert subprocess.check_output(command, text=True, timeout=120) == "7\n"
