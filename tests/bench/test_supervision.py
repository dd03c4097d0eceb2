import subprocess
import sys

import pytest

pytestmark = pytest.mark.heavy


def test_two_hundred_busy_actors_are_watched_with_no_verdict():
    """What that costs is for the benchmark to judge, on a quiet machine."""
    command = [sys.executable, "-m", "bench.supervision", "--agents", "2", "--seconds", "4"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert "200 actors" in run.stdout, run.stdout + run.stderr
    assert "; 0 verdicts" in run.stdout
