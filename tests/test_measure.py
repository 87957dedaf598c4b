import pytest

from bench.measure import measure, measure_in_turn

TRAINER = """
import json, sys, time
from bench.measure import end_turn
with open(sys.argv[2].removeprefix("--out_dir=") + "/metrics.jsonl", "w") as log:
    for step in range(int(sys.argv[1])):
        print(json.dumps({"step": step, "at": time.time()}), file=log)
        end_turn()
"""


def test_trainers_alternate_until_each_has_finished():
    runs = measure_in_turn([["-c", TRAINER, 3], ["-c", TRAINER, 2]])
    order = sorted((row["at"], i) for i, run in enumerate(runs) for row in run.rows)
    assert [i for _, i in order] == [0, 1, 0, 1, 0] and all(run.peak_gb > 0 for run in runs)


def test_a_failure_is_shown_and_a_slow_run_has_no_rows():
    with pytest.raises(SystemExit, match="ZeroDivisionError"):
        measure_in_turn([["-c", TRAINER, 3], ["-c", "1 / 0"]])
    assert measure("-c", "import time; time.sleep(60)", timeout=0.2).rows == []
