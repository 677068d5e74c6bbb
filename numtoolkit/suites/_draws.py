"""C++'s random engines under libstdc++'s uniform_real_distribution<float>, bit for bit."""

import numpy as np

_MULTIPLIER, _MODULUS = 16807, 2**31 - 1


def minstd_uniform(count: int, seed: int) -> np.ndarray:
    """Return numbers in [0, 1) from std::default_random_engine."""
    states = np.array([seed * _MULTIPLIER % _MODULUS])
    while len(states) < count:
        # The state n steps on is this one times the multiplier to the n.
        jump = pow(_MULTIPLIER, len(states), _MODULUS)
        states = np.concatenate([states, states * jump % _MODULUS])
    return _canonical(states[:count] - 1, 2**31)


def mersenne_uniform(count: int, seed: int) -> np.ndarray:
    """Return numbers in [0, 1) from std::mt19937, which NumPy's legacy generator seeds alike."""
    return _canonical(np.random.RandomState(seed).randint(2**32, size=count, dtype="u4"), 2**32)


def between(uniform: np.ndarray, low: float, high: float) -> np.ndarray:
    return uniform * (np.float32(high) - np.float32(low)) + np.float32(low)


def _canonical(draws: np.ndarray, span: int) -> np.ndarray:
    below_one = np.nextafter(np.float32(1), np.float32(0))
    return np.asarray(np.minimum(draws.astype(np.float32) / np.float32(span), below_one))
