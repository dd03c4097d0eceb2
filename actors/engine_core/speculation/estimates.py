"""How likely a guess is to be accepted, and what it costs, going by the latest ones. Pure.

Costs are counted in tokens: those that the engine would otherwise have produced in that time. So a
guess is worth making if its chance of being accepted exceeds its cost.
"""

from collections.abc import Callable
from typing import NamedTuple

# An acceptance rate starts from so many imagined guesses that had the prior chance.
_PRIOR_GUESSES = 6
# The weight of the latest step in the averages of time.
_LATEST = 0.04
# Until steps of different sizes have been timed, a step costs as much as so many rows.
_PRIOR_FIXED_ROWS = 10
# That assumption weighs as much as timed steps whose rows have this variance.
_PRIOR_VARIANCE = 0.5
# Whatever the timings say, a row is never free, and a nearly certain guess is worth one.
_CHEAPEST_ROW, _DEAREST_ROW = 0.12, 0.9


class Acceptance:
    """The share of the guesses of each grade that were accepted, of about the latest `memory`."""

    def __init__(self, prior: Callable[[int], float], memory: int) -> None:
        self._prior, self._decay = prior, 1 - 1 / memory
        self._counts: dict[int, tuple[float, float]] = {}

    def chance(self, grade: int) -> float:
        accepted, guessed = self._counts.get(grade, (0, 0))
        return (accepted + _PRIOR_GUESSES * self._prior(grade)) / (guessed + _PRIOR_GUESSES)

    def record(self, grade: int, was_accepted: bool) -> None:
        accepted, guessed = self._counts.get(grade, (0, 0))
        self._counts[grade] = accepted * self._decay + was_accepted, guessed * self._decay + 1


class Prices(NamedTuple):
    """In tokens: one more row in the model's step, and one step of a draft model."""

    row: float
    draft_step: float


class Costs:
    """Fits a line to the decode steps' times by their rows. Recent steps count most."""

    def __init__(self) -> None:
        self._steps = self._new_draft_steps = 0
        # The averages of one step of the model, and the time of one step of a draft.
        self._rows = self._seconds = self._tokens = self._draft_steps = self._draft_step_s = 0.0
        self._variance = self._covariance = 0.0

    def observe(self, rows: int, seconds: float, tokens: int) -> None:
        """Records a step of the model that gave `tokens` tokens."""
        self._steps += 1
        weight = max(1 / self._steps, _LATEST)
        if self._steps > 1:  # a step may have waited for its turn at the cores
            seconds = min(seconds, 2 * self._seconds * max(rows / self._rows, 1))
        more_rows, more_s = rows - self._rows, seconds - self._seconds
        self._rows += weight * more_rows
        self._seconds += weight * more_s
        self._variance = (1 - weight) * (self._variance + weight * more_rows * more_rows)
        self._covariance = (1 - weight) * (self._covariance + weight * more_rows * more_s)
        self._tokens += weight * (tokens - self._tokens)
        self._draft_steps += weight * (self._new_draft_steps - self._draft_steps)
        self._new_draft_steps = 0

    def observe_draft_step(self, seconds: float) -> None:
        """A quicker step is believed at once, since the first ones also capture their graphs."""
        self._new_draft_steps += 1
        known = self._draft_step_s or seconds
        change = min(seconds, 2 * known) - known
        self._draft_step_s = seconds if 2 * seconds < known else known + _LATEST * change

    def prices(self) -> Prices:
        if not self._seconds:
            return Prices(_CHEAPEST_ROW, 0.0)
        prior_s = self._seconds / (self._rows + _PRIOR_FIXED_ROWS)
        row_s = (self._covariance + _PRIOR_VARIANCE * prior_s) / (self._variance + _PRIOR_VARIANCE)
        tokens_per_s = self._tokens / (self._seconds + self._draft_steps * self._draft_step_s)
        row = min(max(row_s * tokens_per_s, _CHEAPEST_ROW), _DEAREST_ROW)
        return Prices(row, self._draft_step_s * tokens_per_s)
