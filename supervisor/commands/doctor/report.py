"""The doctor's report, which is printed as it grows, and the time that is left for it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from supervisor.drill.client import LoadError
from supervisor.drill.server import ServerError


class Failure(Exception):
    """A check cannot go on. The checks that do not depend on it still run."""


class Report:
    def __init__(self, file: Path | None, limit_s: float) -> None:
        """Raises OSError if the file cannot be written."""
        self.has_passed = True
        self._file, self.limit_s, self._started = file, limit_s, time.monotonic()
        if file is not None:
            file.write_text("")

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started

    def time_left(self, most_s: float) -> float:
        """The time-out for one wait. Raises Failure if no time is left."""
        if (left := self.limit_s - self.elapsed_s) <= 0:
            raise Failure(f"the time limit of {self.limit_s:g} s is spent")
        return min(left, most_s)

    def say(self, *lines: str) -> None:
        text = "".join(f"{line}\n" for line in lines)
        print(text, end="", flush=True)
        if self._file is not None:
            with self._file.open("a", encoding="utf-8") as file:
                file.write(text)

    def check(self, is_sound: bool, line: str) -> None:
        self.has_passed &= is_sound
        self.say(f"  {'ok' if is_sound else 'FAILED'}: {line}")

    @contextmanager
    def section(self, title: str) -> Iterator[None]:
        """A failure in the block is reported, and ends only this section."""
        self.say("", f"{title} (at {self.elapsed_s:.0f} s)")
        try:
            yield
        except (Failure, LoadError, ServerError, OSError) as error:
            self.check(False, str(error) or type(error).__name__)
