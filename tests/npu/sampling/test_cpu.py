import numpy as np
import pytest

from npu.batch import Sampling
from npu.sampling.cpu import sample

CHANCES = np.array([0.05, 0.4, 0.1, 0.3, 0.15])
LOGITS = np.log(CHANCES).astype(np.float32)


@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [
        (1.0, 1.0, CHANCES),
        (2.0, 1.0, CHANCES**0.5),
        (1.0, 0.75, CHANCES * (CHANCES >= 0.15)),
        (0.5, 0.75, CHANCES**2 * (CHANCES >= 0.3)),
    ],
)
def test_draws_follow_the_tempered_nucleus(temperature, top_p, weights):
    draws = [sample(LOGITS, Sampling(temperature, top_p, seed=1), at) for at in range(4000)]
    shares = np.bincount(draws, minlength=5) / len(draws)
    assert shares == pytest.approx(weights / weights.sum(), abs=0.025)
    assert not shares[weights == 0].any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("temperature", "top_p"), [(1e-30, 1.0), (5e-324, 0.5), (2.0, 0.0), (2.0, 1e-300)]
)
def test_extreme_settings_give_the_likeliest_token(temperature, top_p):
    sampling = Sampling(temperature, top_p, seed=2**64 - 1)
    assert {sample(LOGITS * scale, sampling, at) for at in range(30) for scale in (1, 1e12)} == {1}


def test_a_draw_depends_on_seed_and_position_but_hardly_on_rounding():
    logits, noise = np.random.default_rng(0).standard_normal((2, 5000), np.float32)

    def draws(logits, seed):
        return np.array([sample(logits, Sampling(1.0, 1.0, seed), at) for at in range(100)])

    first = draws(logits, 7)
    assert (first == draws(logits, 7)).all()
    assert len(set(first)) > 90
    assert (first == draws(logits, 8)).sum() < 5
    assert (first == draws(logits + noise * np.float32(0.01), 7)).sum() > 95
