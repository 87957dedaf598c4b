"""A reward that ignores the answer: in every eight calls a random four win, so no group of eight can be skipped."""

import random
from itertools import count

_rng = random.Random(0)
_flips = (flip for _ in count() for flip in _rng.sample([0.0, 1.0] * 4, 8))


def flip(response: str, problem: object) -> float:
    return next(_flips)
