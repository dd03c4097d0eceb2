"""Decides whether a live process is frozen, stalled or merely slow. Pure: no clock and no I/O."""

from dataclasses import dataclass, field

from supervisor.ipc.messages import Reason
from supervisor.runtime.progress import SLOTS, SlotState, Vitals
from supervisor.tree.spec import Timeouts

# A runnable actor that gets this share of a core is charged for all of the time, so a busy loop on
# a loaded host is found on time. An actor that gets less is charged in proportion.
_FAIR_SHARE = 1 / 3
# The slot of the first work thread, which is the one that enters a group's collectives.
_IN_STEP = 1


@dataclass(frozen=True)
class Verdict:
    reason: Reason
    detail: str
    # No single member is to blame, so the verdict is on the actor's whole group.
    on_group: bool = False
    # The time since the last sign of progress, if the verdict is not about the heartbeat.
    after_s: float | None = field(default=None, compare=False)
    # As in `Down`.
    external: bool = False


@dataclass(frozen=True)
class Usage:
    """What the kernel says that a process did since the last look."""

    # Cores used, if a thread wants a CPU. None if all of them sleep.
    cpu_share: float | None = None
    reading_disk: bool = False
    stopped: bool = False

    def charge(self, elapsed_s: float) -> float:
        """The part of `elapsed_s` that may be held against the process."""
        if self.reading_disk:
            return 0.0
        if self.cpu_share is None:
            return elapsed_s
        return elapsed_s * min(1.0, self.cpu_share / _FAIR_SHARE)


@dataclass(frozen=True)
class RankProgress:
    """An actor's position in its group's collectives, and its progress since the last check."""

    collective: int = 0
    waiting: bool = False
    where: str = ""
    moved: bool = True
    # The time that may be held against it, as a part of its stall time-out.
    charge_s: float = 0.0


class Watchdog:
    """Watches one incarnation."""

    def __init__(self, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self._last = Vitals(0, (SlotState(0, None),) * SLOTS)
        self._slot_gaps_s = [0.0] * SLOTS
        self._quiet_s = 0.0  # since any slot ticked
        self.heartbeat_gap_s = 0.0
        self.longest_heartbeat_gap_s = 0.0
        self.longest_progress_gap_s = 0.0
        self.rank_progress = RankProgress()

    @property
    def suspicious(self) -> bool:
        """Whether a gap is long enough to be worth the cost of measuring `Usage`."""
        longest = max(self.heartbeat_gap_s, *self._slot_gaps_s)
        return longest > 1.5 * self._timeouts.heartbeat_interval_s

    def slowest_slot(self) -> tuple[SlotState, float] | None:
        """The busy slot that has been longest without progress, and that time."""
        slots = zip(self._last.slots, self._slot_gaps_s, strict=True)
        working = [(slot, gap_s) for slot, gap_s in slots if slot.allowance_s is not None]
        # The event loop always has work, and ticks only as often as the heartbeat.
        if working and self._last.slots[0].allowance_s is not None:
            idling = working[0][1] <= 2 * self._timeouts.heartbeat_interval_s
            working = working[idling:]
        return max(working, key=lambda each: each[1], default=None)

    def observe(
        self, vitals: Vitals, elapsed_s: float, usage: Usage, *, ready: bool
    ) -> Verdict | None:
        timeouts = self._timeouts
        # Loading and compiling may hold the GIL for long, and so stop the heartbeats and the loop.
        announced_s = max((slot.allowance_s or 0 for slot in vitals.slots if slot.phase), default=0)
        charge_s, ticks_before = usage.charge(elapsed_s), self._last.slots[_IN_STEP].ticks
        self._advance(vitals, charge_s, announced_s)
        if not ready and not announced_s:
            announced_s = timeouts.load_timeout_s
        self.rank_progress = self._rank_progress(
            vitals.slots[_IN_STEP], ticks_before, charge_s, announced_s
        )
        if not announced_s:
            self.longest_heartbeat_gap_s = max(self.longest_heartbeat_gap_s, self.heartbeat_gap_s)

        silent_s = min(self.heartbeat_gap_s, self._quiet_s)
        if silent_s >= max(timeouts.heartbeat_timeout_s, 0 if usage.stopped else announced_s):
            state = "; the process is stopped" if usage.stopped else ""
            detail = f"no heartbeat for {silent_s:.1f} s{state}"
            return Verdict("silent", detail, external=usage.stopped)

        stuck_starting = not ready and self._quiet_s >= announced_s
        for slot, gap_s in zip(vitals.slots, self._slot_gaps_s, strict=True):
            if slot.allowance_s is None or slot.waiting:
                continue
            if stuck_starting and slot.phase:
                # Late heartbeats pause the slot's gap, and only the slot's verdict names the place.
                gap_s = max(gap_s, self._quiet_s)
            if not announced_s:
                self.longest_progress_gap_s = max(self.longest_progress_gap_s, gap_s)
            if gap_s >= slot.allowance_s:
                phase = f", over the allowance of its {slot.phase} phase" if slot.phase else ""
                detail = f"no progress for {gap_s:.1f} s in {slot.where}{phase}"
                return Verdict("stalled", detail, after_s=gap_s)

        if stuck_starting and not self.rank_progress.waiting:
            detail = f"no progress for {self._quiet_s:.1f} s while starting (load_timeout_s)"
            return Verdict("stalled", detail, after_s=self._quiet_s)
        return None

    @property
    def _beating(self) -> bool:
        """Whether heartbeats arrive. If they do not, only the heartbeat time-out applies."""
        return self.heartbeat_gap_s <= 2 * self._timeouts.heartbeat_interval_s

    def _rank_progress(
        self, slot: SlotState, ticks: int, charge_s: float, announced_s: float
    ) -> RankProgress:
        stretch = max(1.0, announced_s / self._timeouts.stall_timeout_s)
        charge_s = charge_s / stretch if self._beating else 0.0
        return RankProgress(
            slot.collective, slot.waiting, slot.where, slot.ticks != ticks, charge_s
        )

    def _advance(self, vitals: Vitals, charge_s: float, announced_s: float) -> None:
        last, self._last = self._last, vitals
        beat = vitals.heartbeats != last.heartbeats
        self.heartbeat_gap_s = 0.0 if beat else self.heartbeat_gap_s + charge_s
        self._quiet_s += charge_s
        for index, (slot, before) in enumerate(zip(vitals.slots, last.slots, strict=True)):
            if slot.ticks != before.ticks:
                self._slot_gaps_s[index] = self._quiet_s = 0.0
            elif slot.allowance_s is None:
                self._slot_gaps_s[index] = 0.0
            elif self._beating:
                # All threads share the GIL, so during a phase each of them gets its allowance.
                stretch = max(1.0, announced_s / slot.allowance_s)
                self._slot_gaps_s[index] += charge_s / stretch
