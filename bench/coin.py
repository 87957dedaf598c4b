"""Rewards that ignore the answer, for groups of eight."""

import random
from itertools import count

_rng = random.Random(0)
_flips = (flip for _ in count() for flip in _rng.sample([0.0, 1.0] * 4, 8))
_calls = count()


def flip(response: str, problem: object) -> float:
    """In every eight calls a random four win, so no group can be skipped."""
    return next(_flips)


def half_equal(response: str, problem: object) -> float:
    """The same for every other group. In the groups between those, no answer wins."""
    group = next(_calls) // 8
    return next(_flips) if group % 2 == 0 else 0.0
