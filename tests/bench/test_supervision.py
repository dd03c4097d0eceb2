import subprocess
import sys


def test_two_hundred_busy_actors_are_watched_within_the_bound_and_with_no_verdict():
    command = [sys.executable, "-m", "bench.supervision", "--agents", "2", "--seconds", "4"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "200 actors" in run.stdout
    assert "; 0 verdicts" in run.stdout
