"""Property tests that draw their events from a `random.Random`, the same ones on every run."""

from hypothesis import HealthCheck, given, settings, strategies


def seeded(runs):
    options = settings(
        max_examples=runs, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
    )
    return lambda test: options(given(random=strategies.randoms(use_true_random=True))(test))
