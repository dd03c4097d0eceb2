"""What a canary gives, and how that is compared with its baseline. Pure."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Self

import msgspec

_EPSILON = {"float32": 2**-23, "float16": 2**-10, "bfloat16": 2**-7}
# A few runs show only a part of the range over which a result may vary.
_MARGIN = 4


class Reading(msgspec.Struct, frozen=True):
    values: list[float]
    # If asked for, by rank: a checksum of each share that the rank gave to a collective.
    shares: tuple[tuple[int, ...], ...] = ()

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, self.values))

    def distance(self, other: "Reading") -> float:
        if not (self.is_finite and other.is_finite):
            return math.inf
        return max(abs(one - two) for one, two in zip(self.values, other.values, strict=True))


class Expectation(msgspec.Struct, frozen=True):
    """A baseline, with how far a good result may lie from it: 0 if the step repeats exactly."""

    reading: Reading
    tolerance: float
    recorded_by: str

    @classmethod
    def of(cls, repeats: Sequence[Reading], dtype: str, recorded_by: str) -> Self:
        spread = max(one.distance(other) for one, other in combinations(repeats, 2))
        # A step that varies at all may move any value by a unit in its last place.
        rounding = _EPSILON[dtype] * max(map(abs, repeats[0].values))
        return cls(repeats[0], _MARGIN * max(spread, rounding) if spread else 0.0, recorded_by)

    def allows(self, reading: Reading) -> bool:
        return self.reading.distance(reading) <= self.tolerance

    def rank_at_fault(self, reading: Reading) -> int | None:
        """The rank whose share went wrong first. Until then, all ranks had the right input."""
        if self.tolerance:
            return None
        pairs = zip(self.reading.shares, reading.shares, strict=True)
        differences = [[one != other for one, other in zip(*pair, strict=False)] for pair in pairs]
        for of_collective in zip(*differences, strict=False):
            if any(of_collective):
                return of_collective.index(True) if sum(of_collective) == 1 else None
        return None

    def describe(self, reading: Reading) -> str:
        if not reading.is_finite:
            return "its canary gave NaN"
        allowed = f", where {self.tolerance:.3g} is allowed" if self.tolerance else ""
        distance = self.reading.distance(reading)
        return f"its canary is off by {distance:.3g} from {self.recorded_by}'s baseline{allowed}"
