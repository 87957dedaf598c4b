"""The manual's two Slurm scripts, word for word, under stand-ins for Slurm and for the trainer.

The stand-ins follow the manuals of sbatch, scontrol and scancel. Time is counted in the trainer's steps.
"""

import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

DOCS = Path(__file__).parent.parent / "docs"
JOB_ID = 700

COMMANDS = {
    # Its arguments are its name, the steps that it needs, and the step at which it fails.
    "trainer": """
        [ -e "$1.finished" ] && exit 0
        step=$(cat "$1.saved" 2> /dev/null || echo 0)
        trap 'sleep 0.05; echo $step > "$1.saved"; exit 1' TERM
        touch "$1.unfinished"
        ls *.unfinished | wc -l >> on_disk
        while ((step < $2)); do
            ((step + 1 == ${3:-0})) && exit 1
            ((step += 1))
            echo "$1" >> steps
            echo >> clock
            if (($(wc -l < clock) == STEPS_A_JOB)); then
                kill -s "$SIGNAL" "$BATCH_SHELL"
                for _ in {1..500}; do sleep 0.01; done
                kill -s KILL 0  # The time limit has come.
            fi
        done
        mv "$1.unfinished" "$1.finished"
    """,
    "torchrun": "exec trainer run $RUN",
    # srun does not pass SIGTERM on, but kills its step.
    "srun": """
        while [[ $1 == --* ]]; do shift; done
        trap 'kill -s KILL $!' TERM
        bash -c 'echo $$ > step_pid; exec "$@"' step "$@" &
        wait $!
    """,
    "scancel": '[ "$*" = "--signal=TERM $SLURM_JOB_ID" ] && kill -s TERM $(cat step_pid)',
    # A job that is requeued is ended, so what has not been saved by then is lost.
    "scontrol": """
        [ "$1 $2" = "show hostnames" ] && exec printf 'node1\\nnode2\\n'
        [ "$1" = requeue ] && echo "$2" > requeued && kill -s KILL 0
    """,
}


def script_of(page):
    (script,) = re.findall(r"```sh\n(#!/bin/bash\n.*?)```", (DOCS / page).read_text(), re.DOTALL)
    return script


def options_of(script):
    """sbatch reads its options only up to the first command."""
    header = re.match(r"(#.*\n)*", script)[0]
    return dict(re.findall(r" --([\w-]+)=?(\S*)", header))


def sbatch(folder, page, steps_a_job, restarts=0, **variables):
    """Run the page's script until the queue is empty. Returns each task's exit code, and its number of restarts."""
    script = script_of(page)
    options = options_of(script)
    (folder / "job.sh").write_text(script)
    (folder / "bin").mkdir(exist_ok=True)
    for name, text in COMMANDS.items():
        (folder / "bin" / name).write_text(f"#!/bin/bash\n{text}\n")
        (folder / "bin" / name).chmod(0o755)

    first, last = map(int, options.get("array", "0-0").split("-"))
    shared = dict(PATH=f"{folder}/bin:{os.environ['PATH']}", STEPS_A_JOB=steps_a_job)
    shared["SIGNAL"] = re.fullmatch(r"B:(\w+)@\d+", options["signal"])[1]
    queue = [(task, restarts) for task in range(first, last + 1)]
    ended = {}
    while queue:
        task, count = queue.pop(0)
        env = shared | dict(SLURM_JOB_ID=JOB_ID + last - task)
        own_name = str(JOB_ID)
        if "array" in options:  # one task's SLURM_JOB_ID is the array's, and so names all the tasks
            env |= dict(SLURM_ARRAY_JOB_ID=JOB_ID, SLURM_ARRAY_TASK_ID=task, SLURM_ARRAY_TASK_COUNT=last - first + 1)
            own_name = f"{JOB_ID}_{task}"
        if count:
            env["SLURM_RESTART_COUNT"] = count
        exit_code = run_job(folder, env | variables)
        if (folder / "requeued").exists():
            assert "requeue" in options and (folder / "requeued").read_text().strip() == own_name
            queue.append((task, count + 1))
        else:
            ended[task] = exit_code, count
    return [ended[task] for task in sorted(ended)]


def run_job(folder, env):
    for name in ("clock", "requeued"):
        (folder / name).unlink(missing_ok=True)
    command = ["bash", "-c", "BATCH_SHELL=$$ exec bash job.sh"]
    env = {name: str(value) for name, value in env.items()}
    # The job has a process group of its own, so a stand-in's `kill 0` reaches nothing else.
    with subprocess.Popen(command, cwd=folder, env=env, start_new_session=True) as job:
        try:
            return job.wait(timeout=30)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def list_arms(folder, count, failing=()):
    """Arms of three steps, with a comment as the study's dry run writes one. A failing arm fails at its second."""
    lines = [f"trainer 'arm {i}' 3 {2 * (i in failing)}  # memory 1 GB; disk 2 GB\n" for i in range(count)]
    (folder / "arms.txt").write_text("".join(lines))


def finished(folder):
    return sorted(int(path.stem.removeprefix("arm ")) for path in folder.glob("*.finished"))


def steps_taken(folder):
    return len((folder / "steps").read_text().splitlines())


def most_on_disk(folder):
    return max(map(int, (folder / "on_disk").read_text().split()))


@pytest.mark.parametrize("page", ["paper.md", "scaling.md"])
def test_a_script_has_a_time_limit_keeps_its_log_and_leaves_torchrun_its_600_seconds(page):
    options = options_of(script_of(page))
    assert options["time"] and options["open-mode"] == "append"
    assert int(options["signal"].partition("@")[2]) > 600


def test_a_study_finishes_with_no_step_lost_and_one_unfinished_arm_a_job(tmp_path):
    list_arms(tmp_path, 19)
    assert sbatch(tmp_path, "paper.md", steps_a_job=7) == [(0, 2), (0, 2), (0, 2), (0, 1)]
    assert finished(tmp_path) == list(range(19))
    assert steps_taken(tmp_path) == 19 * 3
    assert most_on_disk(tmp_path) == 4


def test_one_failing_arm_holds_up_no_other_and_a_new_submission_finishes_it(tmp_path):
    list_arms(tmp_path, 12, failing=[1])
    assert [exit_code for exit_code, _ in sbatch(tmp_path, "paper.md", steps_a_job=5)] == [0, 1, 0, 0]
    assert finished(tmp_path) == [0, *range(2, 12)]
    list_arms(tmp_path, 12)
    assert sbatch(tmp_path, "paper.md", steps_a_job=5) == [(0, 0)] * 4
    assert finished(tmp_path) == list(range(12))


def test_failing_arms_neither_pile_up_nor_requeue_their_job(tmp_path):
    list_arms(tmp_path, 19, failing=range(19))
    assert sbatch(tmp_path, "paper.md", steps_a_job=7) == [(2, 0)] * 4
    assert most_on_disk(tmp_path) == 2 * 4


def test_a_run_resumes_until_it_finishes(tmp_path):
    assert sbatch(tmp_path, "scaling.md", steps_a_job=3, RUN="8") == [(0, 2)]
    assert (tmp_path / "run.finished").exists() and steps_taken(tmp_path) == 8


def test_a_run_that_fails_is_not_requeued(tmp_path):
    assert sbatch(tmp_path, "scaling.md", steps_a_job=3, RUN="8 5") == [(1, 1)]


@pytest.mark.parametrize("page", ["paper.md", "scaling.md"])
def test_a_job_is_requeued_at_most_99_times(tmp_path, page):
    list_arms(tmp_path, 1)
    assert sbatch(tmp_path, page, steps_a_job=1, restarts=98, RUN="3")[0] == (1, 99)


@pytest.mark.parametrize("page", ["paper.md", "scaling.md"])
def test_a_cancelled_job_is_not_requeued(tmp_path, page):
    list_arms(tmp_path, 1)
    assert sbatch(tmp_path, page, steps_a_job=1, RUN="3", SIGNAL="TERM")[0] == (-signal.SIGTERM, 0)
