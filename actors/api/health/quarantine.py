"""Finds the request that kills actors, by splitting the suspects, and bars it. Pure.

Requests are known by a hash of their content, since clients retry. Being in a batch that died
proves nothing. So after a second death the suspects run in two groups, and a death in one group's
step splits that group further, until an actor dies in a step that held a single suspect.

Such a request usually kills at the same point of its output each time. So a group is isolated only
for the few steps around that point, which costs the engine almost nothing.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec

from actors.api.errors import ApiError
from actors.messages import Isolation

# The number of groups at each split. Three splits tell 256 suspects apart.
_GROUPS = (2, 8, 16)
_DEATHS_BEFORE_SPLIT = 2
# Suspects that were in this many deaths have no fixed crash point, and are isolated throughout.
_DEATHS_BEFORE_THROUGHOUT = 4
# Tokens that were sampled just before a death may not have reached the API.
WINDOW_TOKENS = 8
# A suspect is cleared when its output is this far past the furthest point at which it saw a death.
CLEAN_TOKENS = 256
# Long enough for several restarts of a large model.
SUSPECT_S = 3600.0
BARRED_S = 24 * 3600.0
_REMEMBERED = 4096


@dataclass(frozen=True)
class Witness:
    """A request that may have been in the step in which an actor died."""

    content: bytes
    name: str
    # The tokens of its output so far.
    generated: int
    # Its group of suspects, if that group had the step to itself.
    group: str = ""


class _Record(msgspec.Struct):
    expires_at: float = 0.0
    deaths: int = 0
    request_id: str = ""
    furthest: int = 0
    isolation: Isolation | None = None
    # The splits that have led to its group, and whether it is that group's only member.
    splits: int = 0
    is_alone: bool = False
    # Whether it is isolated until it is cleared, and not only around one point.
    is_throughout: bool = False
    # The death that it alone caused.
    proof: str | None = None


class Quarantine:
    def __init__(self, saved: bytes = b"") -> None:
        """`saved` is from the `snapshot` of an earlier incarnation."""
        self._records = msgspec.msgpack.decode(saved, type=dict[bytes, _Record]) if saved else {}
        self._has_changed = False

    def check(self, content: bytes) -> Isolation | None:
        """How the request must be isolated, if at all. Raises ApiError if it is barred."""
        record = self._records.get(content)
        if record is None:
            return None
        if record.proof is not None:
            message = f"This request has brought actors down before, the last time: {record.proof}"
            raise ApiError(422, message, code="request_quarantined")
        return record.isolation

    def died(self, witnesses: Iterable[Witness], death: str, now: float) -> Witness | None:
        """Counts a death against each content once. Returns the request that it bars, if any."""
        copies: dict[bytes, list[Witness]] = {}
        for witness in witnesses:
            copies.setdefault(witness.content, []).append(witness)
        suspects: list[list[Witness]] = []
        barred = None
        for content, seen in copies.items():
            record = self._records.setdefault(content, _Record())
            if record.proof is not None:
                continue
            record.deaths += 1
            record.request_id, record.expires_at = seen[-1].name, now + SUSPECT_S
            record.furthest = max(record.furthest, *(each.generated for each in seen))
            if record.is_alone and _died_apart(record, seen):
                self._relieve_other_groups(record)
                record.proof, record.expires_at, barred = death, now + BARRED_S, seen[-1]
            elif record.deaths >= _DEATHS_BEFORE_SPLIT:
                suspects.append(seen)
        if suspects:
            self._split(suspects)
        self._forget_oldest()
        self._has_changed |= bool(copies)
        return barred

    def progressed(self, content: bytes, generated: int) -> None:
        record = self._records.get(content)
        if record is not None and generated >= record.furthest + CLEAN_TOKENS:
            self.absolve(content)

    def absolve(self, content: bytes) -> None:
        """Clears a suspect that ran to its end. A bar stays, since another copy did the harm."""
        if (record := self._records.get(content)) is not None and record.proof is None:
            self._remove([content])

    def expire(self, now: float) -> None:
        self._remove([content for content, each in self._records.items() if now >= each.expires_at])

    def clear(self) -> None:
        self._remove(list(self._records))

    def snapshot(self) -> bytes | None:
        """The records, if they have changed since the last call."""
        has_changed, self._has_changed = self._has_changed, False
        return msgspec.msgpack.encode(self._records) if has_changed else None

    def entries(self) -> list[dict[str, object]]:
        return [
            {
                "hash": content.hex(),
                "state": "quarantined" if each.proof else "alone" if each.is_alone else "suspect",
                "deaths": each.deaths,
                "last_request_id": each.request_id,
                "cause": each.proof,
            }
            for content, each in self._records.items()
            if each.isolation is not None
        ]

    def _split(self, suspects: list[list[Witness]]) -> None:
        records = [self._records[seen[0].content] for seen in suspects]
        # Only a death in their group's own step is a reason to split them more finely.
        is_narrowed = all(map(_died_apart, records, suspects))
        if is_narrowed:
            splits, is_throughout = records[0].splits, records[0].is_throughout
            self._relieve_other_groups(records[0])
        else:
            splits, is_throughout = 0, False
        is_throughout |= len(suspects) <= _GROUPS[0]
        size = math.ceil(len(suspects) / _GROUPS[min(splits, len(_GROUPS) - 1)])
        split = f"suspects-{suspects[0][0].content.hex()[:16]}-{records[0].deaths}"
        for index, (record, seen) in enumerate(zip(records, suspects, strict=True)):
            is_elusive = not is_narrowed and record.deaths >= _DEATHS_BEFORE_THROUGHOUT
            record.is_throughout = is_throughout or is_elusive
            record.is_alone = min(size, len(suspects) - index // size * size) == 1
            record.splits = splits + 1
            points = [each.generated for each in seen]
            start, end = min(points), max(points) + WINDOW_TOKENS
            if record.is_throughout:
                start, end = 0, record.furthest + CLEAN_TOKENS
            record.isolation = Isolation(f"{split}/{index // size}", start, end)

    def _relieve_other_groups(self, guilty: _Record) -> None:
        """Shortens the isolation of the split's other groups: `guilty` explains their deaths."""
        assert guilty.isolation is not None
        split = guilty.isolation.group.partition("/")[0]
        for record in self._records.values():
            if record.isolation is not None and record.is_throughout:
                group, point = record.isolation.group, record.furthest
                if group.partition("/")[0] == split:
                    record.isolation = Isolation(group, point, point + WINDOW_TOKENS)
                    record.is_throughout = False

    def _forget_oldest(self) -> None:
        """Forgets what expires first, so that a flood of suspects evicts no barred request."""
        if (excess := len(self._records) - _REMEMBERED) > 0:
            oldest = sorted(self._records, key=lambda each: self._records[each].expires_at)
            self._remove(oldest[:excess])

    def _remove(self, contents: list[bytes]) -> None:
        for content in contents:
            del self._records[content]
            self._has_changed = True


def _died_apart(record: _Record, seen: list[Witness]) -> bool:
    return record.isolation is not None and record.isolation.group in (each.group for each in seen)
