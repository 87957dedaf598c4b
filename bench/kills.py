"""SIGKILL a two-rank run again and again, repeat its command each time, and compare it with an unbroken run.

python -m bench.kills --kills=20 -- --model=... --max_steps=150 --save_every=3
"""

import argparse
import tempfile
from pathlib import Path

from tests.kills import TARGETS, survives

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("flags", nargs="+", help="for train.py, after --")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        same = survives(args.flags, [TARGETS[i % len(TARGETS)] for i in range(args.kills)], Path(folder))
    print("weights, metrics and samples are", "bit-identical" if same else "DIFFERENT")
    raise SystemExit(not same)
