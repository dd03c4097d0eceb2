"""Gives the quarantine's groups of suspects steps of their own, within a bounded share. Pure."""

from collections.abc import Collection

from actors.engine_core.sequence import Sequence, State

SHARED = ""
# While other requests have work, suspects get one step in so many in the long run.
STEPS_PER_ISOLATED_STEP = 8
# At first, suspects get every other step for this many steps: enough for two groups' windows.
BURST_STEPS = 32


def is_in_window(sequence: Sequence) -> bool:
    isolation = sequence.request.isolation
    return isolation is not None and isolation.start <= sequence.generated < isolation.end


def is_near_window(sequence: Sequence) -> bool:
    """Whether a death in its next step, or in a hand-over, could count against it alone."""
    isolation = sequence.request.isolation
    if isolation is None or sequence.generated >= isolation.end:
        return False
    is_decoding = sequence.state is State.DECODING
    return not is_decoding or sequence.generated + sequence.in_flight >= isolation.start


def group_of(sequence: Sequence) -> str:
    """The group in whose steps the sequence runs now, or SHARED."""
    isolation = sequence.request.isolation
    if isolation is None or not is_in_window(sequence):
        return SHARED
    # A resumed request computes its prompt again, but the death came at its last token.
    return SHARED if isolation.start and sequence.left > 1 else isolation.group


class GroupRotation:
    _COST = STEPS_PER_ISOLATED_STEP - 1

    def __init__(self) -> None:
        # Each shared step earns one credit. An isolated step that delays other requests spends
        # some.
        self._credit = self._most_credit = BURST_STEPS * self._COST
        self._was_shared = True
        self._last_group = SHARED

    def choose(self, groups: Collection[str]) -> str:
        """The group that gets the next step, of the groups that have work."""
        suspects = sorted(filter(None, groups))
        may_delay_others = self._was_shared and self._credit >= self._COST
        self._was_shared = not suspects or (SHARED in groups and not may_delay_others)
        if self._was_shared:
            self._credit = min(self._most_credit, self._credit + 1)
            return SHARED
        if SHARED in groups:
            self._credit -= self._COST
        self._last_group = next((each for each in suspects if each > self._last_group), suspects[0])
        return self._last_group
