"""What the owners of auxiliary processes have reported, for the admin port and the events."""

from supervisor.ipc.messages import AuxiliaryStatus
from supervisor.telemetry.events import Events

# The host, the auxiliary's name, and the incarnation of its owner if that is an actor.
_Key = tuple[str, str, int | None]


class AuxiliaryTable:
    def __init__(self, events: Events) -> None:
        self._events = events
        self._statuses: dict[_Key, AuxiliaryStatus] = {}

    def update(self, host: str, status: AuxiliaryStatus, incarnation: int | None = None) -> None:
        key, last_exit = (host, status.name, incarnation), status.last_exit
        self._statuses[key] = status
        if status.state == "stopped":
            del self._statuses[key]
        elif status.state == "restarting" and last_exit and last_exit.reason != "requested":
            self._events.record("auxiliary_lost", status.name, last_exit.detail, last_exit.reason)

    def forget(self, owner: str, incarnation: int) -> None:
        """Drops the entries of a dead owner, since auxiliaries die with their owner."""
        self._statuses = {
            key: status
            for key, status in self._statuses.items()
            if (status.owner, key[2]) != (owner, incarnation)
        }

    def by_host(self) -> list[tuple[str, AuxiliaryStatus]]:
        return [(key[0], status) for key, status in self._statuses.items()]
