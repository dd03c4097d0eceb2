"""Decides when a worker's failures call for a self-test."""

_FAILURES_IN_A_ROW = 3


class Unsound(Exception):
    """A worker has failed on input that is known to be good, so it exits and is restarted."""


class FailureStreak:
    """Counts consecutive failures. Requests may cause them all, so a streak restarts nothing."""

    def __init__(self) -> None:
        self._failures = 0

    def succeeded(self) -> None:
        self._failures = 0

    def failed(self) -> bool:
        """Counts a failure, and returns whether the self-test is due."""
        self._failures = (self._failures + 1) % _FAILURES_IN_A_ROW
        return not self._failures
