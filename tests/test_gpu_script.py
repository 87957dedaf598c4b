import subprocess
from unittest.mock import patch

import pytest

from bench import gpu

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("part, figure", [("parity", "phi3"), ("graphs", "True"), ("ddp", "Adam"), ("lora", "float16")])
def test_the_checks_pass_in_rehearsal(capsys, part, figure):
    gpu._run_part(part)  # exits if a check fails
    assert figure in capsys.readouterr().out


@pytest.mark.parametrize("part", ["paper", "lora-4b"])
def test_the_timings_rehearse(capsys, part):
    with patch("bench.rank._PROMPTS", (9, 12)):
        gpu._run_part(part)
    assert "peak while updating" in capsys.readouterr().out


def test_a_failing_part_hides_no_other():
    outcomes = [subprocess.CalledProcessError(1, ""), None, subprocess.TimeoutExpired("", 1), *[None] * 4]
    failed = pytest.raises(SystemExit, match=r"failed: parity, ddp \(out of time\)$")
    with patch.object(subprocess, "run", side_effect=outcomes) as run, failed:
        gpu.main()
    assert run.call_count == len(gpu._PARTS) and sum(seconds for _, seconds in gpu._PARTS.values()) <= gpu._SECONDS
