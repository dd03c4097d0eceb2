"""What the supervisor remembers of its workers' checks. Pure: the time is an argument."""

from collections import Counter
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from supervisor.ipc.messages import AskBaseline, Baseline, Down, Sharers


class IntegrityRecords:
    def __init__(self) -> None:
        # By role: how many of its actors have gone down because of a `corrupt` verdict.
        self.corruptions = Counter[str]()
        # By host and card: the verdicts that named it.
        self.card_verdicts = Counter[tuple[str, str]]()
        self._baselines: dict[str, bytes] = {}
        # By replica: when the last round of checks began that found nothing wrong.
        self._good_at: dict[str, float] = {}
        # The replicas that have passed no check since a `corrupt` verdict.
        self._distrusted: set[str] = set()

    def baseline(self, replica: str, asked: AskBaseline) -> Baseline:
        """The first proposal for a key becomes the baseline of every replica that has that key."""
        if asked.proposal is not None:
            self._baselines.setdefault(asked.key, asked.proposal)
        has_passed = replica in self._good_at and replica not in self._distrusted
        return Baseline(self._baselines.get(asked.key), has_passed)

    def passed(self, replica: str, began_at: float) -> None:
        self._good_at[replica] = began_at
        self._distrusted.discard(replica)

    def sharers(self, place: object, running: Iterable[tuple[str, object]]) -> Sharers:
        """`running` has the replica and the place, a host and a device, of each actor."""
        checked = [(replica, at) for replica, at in running if replica in self._good_at]
        return Sharers(len({replica for replica, at in checked if at == place}), len(checked))

    def accused(self, host: str, devices: Collection[str]) -> None:
        """Counts a verdict against a card that is alone in doubt. Nothing could replace a CPU."""
        if len(devices) == 1 and "cpu" not in devices:
            self.card_verdicts.update((host, card) for card in devices)

    def is_distrusted(self, replica: str) -> bool:
        return replica in self._distrusted

    def suspect_s(self, replica: str, now: float) -> float:
        """The time since the replica was last known to be good. A crash does not reset it."""
        return now - self._good_at.get(replica, now)

    def declared(self, replica: str, down: Down, now: float) -> Down:
        """Notes a death. If corruption is behind it, the result says what is now in doubt."""
        if down.origin.reason != "corrupt":
            return down
        self._distrusted.add(replica)
        self.corruptions[down.role] += 1
        count = self.corruptions[down.role]
        return replace(down, suspect_s=self.suspect_s(replica, now), corruptions=count)
