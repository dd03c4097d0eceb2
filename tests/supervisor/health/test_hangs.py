from signal import SIGCONT, SIGSTOP

import pytest
from msgspec.structs import replace

from supervisor.ipc.messages import Inject
from tests.supervisor.harness import PATIENT

SHORT_S = 0.5
LONG_S = 2.5 * SHORT_S
WATCHFUL = replace(PATIENT, heartbeat_timeout_s=SHORT_S, stall_timeout_s=SHORT_S)
PHASES = {"loading": "load", "warming_up": "warm_up", "compiling": "compile"}


async def verdict_on(tree, name):
    await tree.until(lambda: tree.incarnations().get(name))  # by now it has its stacks
    return tree.events("verdict", name)[0]


async def test_a_stopped_process_is_silent_even_within_a_phase_and_gives_its_stacks(tree):
    await tree.start(*(tree.toy(name, timeouts=WATCHFUL) for name in ("idle", "busy", "sound")))
    tree.cast("busy", "work", "hang_in_layer", 0, "compiling")
    await tree.noted("busy#0 hanging")
    for name in ("idle", "busy"):
        tree.signal(name, SIGSTOP)

    for name in ("idle", "busy"):
        verdict = await verdict_on(tree, name)
        assert verdict.reason == "silent"
        assert verdict.detail.endswith("the process is stopped")
        await tree.ready(name, 1)
    assert "in hang_in_layer" in verdict.stack
    assert tree.events("verdict", "sound") == []


async def test_work_that_stands_still_while_heartbeats_go_on_is_stalled(tree):
    timeouts = replace(PATIENT, stall_timeout_s=SHORT_S)
    await tree.start(*(tree.toy(name, timeouts=timeouts) for name in ("worker", "loop")))
    tree.cast("worker", "work", "hang_in_layer")
    tree.cast("loop", "block_the_loop")

    for name, where, function in [
        ("worker", "layer 17", "hang_in_layer"),
        ("loop", "its event loop", "block_the_loop"),
    ]:
        verdict = await verdict_on(tree, name)
        assert verdict.reason == "stalled"
        assert verdict.detail.endswith(f"in {where}")
        assert f"in {function}" in verdict.stack


async def test_a_call_that_never_gives_up_the_gil_is_silent_and_gives_its_stacks(tree):
    await tree.start(tree.toy("a", timeouts=replace(PATIENT, heartbeat_timeout_s=SHORT_S)))
    tree.cast("a", "work", "hog_for_ever")

    verdict = await verdict_on(tree, "a")
    assert verdict.reason == "silent"
    assert "most recent call first" in verdict.stack


async def test_slow_work_that_ticks_or_was_announced_is_never_restarted(tree):
    jobs = {f"{job}-{phase}": (job, LONG_S, phase) for job in ("sleep", "hog") for phase in PHASES}
    jobs["plod"] = ("plod", LONG_S)
    toys = [tree.toy(name, timeouts=WATCHFUL) for name in jobs]
    starters = [tree.toy(f"start-{name}", "work", *jobs[name], timeouts=WATCHFUL) for name in jobs]
    tree.launch(*toys, *starters)
    for name, job in jobs.items():
        await tree.ready(name)
        tree.cast(name, "work", *job)

    def finished():
        return sum("finished" in line for line in tree.journal()) == 2 * len(jobs)

    await tree.until(lambda: tree.events("verdict") or finished())
    assert tree.events("verdict") == []


async def test_one_long_turn_of_many_short_steps_or_messages_is_no_stall(tree):
    toys = [tree.toy(name, timeouts=WATCHFUL) for name in ("steps", "messages")]
    await tree.start(*toys, tree.toy("sender", monitors=("messages",)))
    await tree.noted("sender#0 Up messages#0")
    tree.cast("steps", "crowd_the_loop", 2 * LONG_S)
    tree.cast("sender", "flood", "messages", 2 * LONG_S)

    ends = {"steps#0 finished the crowd", "sender#0 echoed last"}
    await tree.until(lambda: tree.events("verdict") or ends <= set(tree.journal()))
    assert tree.events("verdict") == []


@pytest.mark.parametrize("where", ["toil", "its event loop"])
@pytest.mark.parametrize("kind", ["hang", "spin"])
async def test_messages_that_keep_coming_hide_no_hang(tree, kind, where):
    timeouts = replace(PATIENT, stall_timeout_s=SHORT_S)
    await tree.start(tree.toy("a", timeouts=timeouts), tree.toy("sender", monitors=("a",)))
    await tree.noted("sender#0 Up a#0")
    if where == "toil":
        tree.cast("a", "work", "sleep")  # from now on, faults affect its work thread
        await tree.noted("a#0 finished sleep")
    tree.cast("sender", "pester", "a")
    await tree.noted("sender#0 echoed again")
    tree.latest["a"].tell(Inject(kind))
    if where == "toil":
        tree.cast("a", "work", "sleep")

    verdict = await verdict_on(tree, "a")
    assert verdict.reason == "stalled"
    assert verdict.detail.endswith(f"in {where}")


async def test_a_hang_within_a_phase_is_caught_by_that_phases_own_allowance(tree):
    def toy(phase, name):
        timeouts = replace(PATIENT, **{f"{name}_timeout_s": SHORT_S})
        return tree.toy(name, "work", "hang_in_layer", 0, phase, timeouts=timeouts)

    tree.launch(*(toy(phase, name) for phase, name in PHASES.items() if name != "load"))
    for name in ("warm_up", "compile"):
        verdict = await verdict_on(tree, name)
        assert verdict.reason == "stalled"
        assert verdict.detail.endswith(f"layer 17, over the allowance of its {name} phase")


@pytest.mark.parametrize(
    ("start", "detail"),
    [
        (("work", "hang_in_layer", 0, "loading"), "layer 17, over the allowance of its load phase"),
        (("wait_for", "never"), "while starting (load_timeout_s)"),
    ],
)
async def test_a_start_that_stands_still_is_caught_by_the_allowance_for_loading(
    tree, start, detail
):
    timeouts = replace(PATIENT, load_timeout_s=2 * SHORT_S)
    # The fork server's imports have the same allowance, so another actor waits for them.
    tree.launch(tree.toy("first"), tree.toy("a", *start, timeouts=timeouts))

    verdict = await verdict_on(tree, "a")
    assert verdict.reason == "stalled"
    assert verdict.detail.endswith(detail)


async def test_injected_faults_are_found_by_the_ordinary_detectors(tree):
    timeouts = replace(PATIENT, stall_timeout_s=SHORT_S)
    reasons = {"crash": "crashed", "hang": "stalled", "spin": "stalled"}
    await tree.start(*(tree.toy(kind, timeouts=timeouts) for kind in (*reasons, "slow")))
    for kind, incarnation in list(tree.latest.items()):
        incarnation.tell(Inject(kind))
        tree.cast(kind, "work", "sleep")

    for kind, reason in reasons.items():
        verdict = await verdict_on(tree, kind)
        assert verdict.reason == reason
        assert "in trigger" in verdict.stack
    assert tree.supervisor.last_exits["crash"].detail == "killed by SIGSEGV"
    await tree.noted("slow#0 finished sleep")


async def test_report_mode_records_a_hang_once_with_its_stacks_and_kills_nothing(tree):
    timeouts = replace(PATIENT, stall_timeout_s=SHORT_S)
    await tree.start(tree.toy("a", timeouts=timeouts), restart_hung=False)
    tree.cast("a", "work", "hang_in_layer")
    report = await tree.event("report", "a")
    await tree.until(lambda: report.stack)
    watchdog = tree.latest["a"].watchdog
    await tree.until(lambda: watchdog.longest_progress_gap_s > 2 * SHORT_S)

    assert report.reason == "stalled"
    assert "in hang_in_layer" in report.stack
    assert tree.events("report") == [report]
    assert (tree.events("verdict"), tree.supervisor.state("a")) == ([], "ready")


async def test_stacks_that_came_too_late_for_a_report_do_not_hide_a_later_crash(tree, monkeypatch):
    monkeypatch.setattr("supervisor.process.local_process._STACKS_S", 0.01)
    await tree.start(tree.toy("a", timeouts=WATCHFUL), restart_hung=False)
    tree.signal("a", SIGSTOP)
    await tree.event("report", "a")
    watchdog = tree.latest["a"].watchdog
    await tree.until(lambda: watchdog.heartbeat_gap_s > 1.5 * SHORT_S)
    tree.signal("a", SIGCONT)
    tree.cast("a", "raise_error")

    assert (await verdict_on(tree, "a")).detail == "ValueError: a toy broke"
