import os

import pytest

from npu.config.spec import ModelError
from npu.platform import cards, claim
from npu.platform.survey import Card, Survey, choose_device, survey

FOUND, NONE = Survey((Card("a card", 1 << 30),)), Survey(problem="no driver")


@pytest.fixture
def npu_smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "2,3")

    def install(script):
        (tmp_path / "npu-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "npu-smi").chmod(0o755)

    return install


@pytest.mark.parametrize(
    ("asked", "files", "usable", "chosen"),
    [
        ("auto", {"npu", "cuda"}, {"npu", "cuda"}, "npu"),
        ("auto", {"cuda"}, {"cuda"}, "cuda"),
        ("auto", {"cuda"}, set(), "cpu"),
        ("auto", set(), {"npu"}, "cpu"),
        ("cuda", {"npu"}, {"npu", "cuda"}, "cuda"),
        ("cpu", {"npu"}, set(), "cpu"),
    ],
)
def test_auto_takes_the_first_device_that_the_host_has(asked, files, usable, chosen):
    look = lambda kind: FOUND if kind in usable else NONE  # noqa: E731
    assert choose_device(asked, look, files.__contains__)[0] == chosen


@pytest.mark.parametrize(
    ("asked", "words"),
    [("auto", "davinci.*no driver.*CANN.*torch_npu"), ("npu", "CANN.*torch_npu"), ("cuda", "CUDA")],
)
def test_a_device_that_cannot_be_used_is_refused_with_what_to_install(asked, words):
    with pytest.raises(ModelError, match=words):
        choose_device(asked, lambda _: NONE, lambda kind: kind == "npu")


def test_a_survey_that_hangs_is_given_up():
    assert survey("npu", timeout_s=0.01).problem.endswith("hung for 0.01 s")


def test_a_cards_physical_id_goes_through_the_visible_ones_and_a_containers_files(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "1,2")
    assert cards.physical_id("npu:1", tmp_path) == "2"
    (tmp_path / "dev").mkdir()
    for name in ("davinci8", "davinci9", "davinci10", "davinci_manager"):
        (tmp_path / "dev" / name).touch()
    assert cards.physical_id("npu:1", tmp_path) == "10"


@pytest.mark.parametrize(
    ("script", "line"),
    [
        (
            """printf 'NPU ID : 3\\n\\tHealth   : OK %s\\nError : NA' "$*" """,
            "Health : OK info -i 3",
        ),
        ("echo no such card; exit 7", "health unknown: npu-smi exited with 7: no such card"),
    ],
)
def test_the_health_line_is_npu_smis_or_says_why_not(npu_smi, script, line):
    npu_smi(script)
    assert cards.health_line("npu:1").startswith(line)


def test_an_npu_smi_that_hangs_is_given_up(npu_smi, monkeypatch):
    monkeypatch.setattr(cards, "_COMMAND_TIMEOUT_S", 0.05)
    npu_smi("exec sleep 60")
    assert "gave no answer" in cards.health_line("npu:0")


def test_a_cards_cpus_are_those_of_its_pci_device(npu_smi, tmp_path):
    npu_smi("echo 'PCIe Bus Info : 0000:C1:00.0'")
    (folder := tmp_path / "sys/bus/pci/devices/0000:c1:00.0").mkdir(parents=True)
    (folder / "local_cpulist").write_text("4-6,96\n")
    assert cards.nearby_cpus("npu:0", tmp_path) == {4, 5, 6, 96}


@pytest.mark.parametrize(("near", "bound"), [({1, 2, 9}, {1, 2}), ({9}, None)])
def test_a_worker_keeps_to_those_of_its_cpus_that_are_near_its_card(monkeypatch, near, bound):
    calls = {}
    monkeypatch.setattr(claim, "nearby_cpus", lambda _: near)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    monkeypatch.setattr(os, "sched_setaffinity", calls.__setitem__)
    claim._stay_near("npu:0")
    assert calls.get(os.getpid()) == bound


def test_the_log_tail_is_the_end_of_that_processs_latest_log(tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_PROCESS_LOG_PATH", str(tmp_path))
    (folder := tmp_path / "debug/plog").mkdir(parents=True)
    for name in ("12_2025", "12_2026", "123_2027"):
        (folder / f"plog-{name}.log").write_text("." * 99999 + name)
    tail = cards.log_tail("npu:0", 12)
    assert tail.endswith("12_2026") and len(tail) < 20000
    assert cards.log_tail("npu:0", 5) == cards.log_tail("cuda:0", 12) == ""


def test_the_wait_for_a_cards_memory_shows_progress_and_has_an_end(monkeypatch):
    monkeypatch.setattr(claim, "_POLL_S", 0)
    ticks = []
    claim.wait_for_memory("npu:0", iter([0, 5, 10]).__next__, 10, ticks.append)
    assert len(ticks) == 2
    monkeypatch.setattr(claim, "MEMORY_WAIT_S", 0)
    with pytest.raises(MemoryError, match=r"npu:0 has 1 MB free.*needs 3.*memory\.fraction"):
        claim.wait_for_memory("npu:0", lambda: 1 << 20, 3 << 20, len)
