"""Our side of bench/speed.py: train.py, taking turns with the other trainers. Its timings are in metrics.jsonl."""

from typing import Any
from unittest.mock import patch

import train
from bench.measure import end_turn
from harness.loop import Loop

_log_step = Loop.log_step


def _log_and_wait(*args: Any, **kwargs: Any) -> None:
    _log_step(*args, **kwargs)
    end_turn()


if __name__ == "__main__":
    with patch.object(Loop, "log_step", _log_and_wait):
        train.main()
