"""Our side of bench/speed.py: train.py, taking turns with the other trainers."""

from typing import Any
from unittest.mock import patch

import train
from bench.measure import end_turn
from harness import run
from harness.runfolder import RunFolder


class _Folder(RunFolder):
    def log(self, *args: Any, **kwargs: Any) -> None:
        super().log(*args, **kwargs)
        end_turn()


if __name__ == "__main__":
    with patch.object(run, "RunFolder", _Folder):
        train.main()
