"""When a worker's failures call for a test of the worker itself."""

_FAILURES_IN_A_ROW = 3


class Unsound(Exception):
    """A worker has failed at work that cannot be at fault, so it ends, and is started afresh."""


class FailureStreak:
    """Requests can be to blame for any number of failures, so a streak alone restarts nothing."""

    def __init__(self) -> None:
        self._failures = 0

    def succeeded(self) -> None:
        self._failures = 0

    def failed(self) -> bool:
        """Whether it is time for that test."""
        self._failures = (self._failures + 1) % _FAILURES_IN_A_ROW
        return not self._failures
