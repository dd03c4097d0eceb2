"""Requests that were there when actors died. Pure.

They are known by a hash of their content, since clients retry. Being in a batch that died proves
nothing, so a request is only barred for a death in a step that it had to itself.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from actors.api.errors import ApiError

DEATHS_BEFORE_ALONE = 2
_REMEMBERED = 65_536


@dataclass
class _Record:
    deaths: int = 0
    request_id: str = ""
    # The death that it alone caused.
    proof: str | None = None


class Quarantine:
    def __init__(self) -> None:
        self._records: dict[bytes, _Record] = {}

    def check(self, content: bytes) -> bool:
        """Whether it must run in steps of its own. Raises ApiError if it may not run at all."""
        record = self._records.get(content)
        if record is None:
            return False
        if record.proof is not None:
            message = f"This request has brought actors down before, the last time: {record.proof}"
            raise ApiError(422, message, code="request_quarantined")
        return record.deaths >= DEATHS_BEFORE_ALONE

    def witnessed(self, requests: Iterable[tuple[bytes, str]]) -> None:
        """These (content, request id) were running in one death. Copies count once."""
        for content, request_id in dict(requests).items():
            record = self._records[content] = self._records.pop(content, _Record())
            record.deaths += 1
            record.request_id = request_id
        while len(self._records) > _REMEMBERED:
            del self._records[next(iter(self._records))]

    def convict(self, content: bytes, death: str) -> None:
        self._records.setdefault(content, _Record()).proof = death

    def absolve(self, content: bytes) -> None:
        """It ran to its end."""
        self._records.pop(content, None)

    def clear(self) -> None:
        self._records.clear()

    def entries(self) -> list[dict[str, object]]:
        return [
            {
                "hash": content.hex(),
                "state": "alone" if record.proof is None else "quarantined",
                "deaths": record.deaths,
                "last_request_id": record.request_id,
                "cause": record.proof,
            }
            for content, record in self._records.items()
            if record.proof is not None or record.deaths >= DEATHS_BEFORE_ALONE
        ]
