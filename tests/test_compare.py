import json
import shlex
import subprocess
import sys
import time

import pytest
from tiny import ROOT, flags, log

import compare
from compare import StoredRun, group_into_arms
from harness.files import read_log
from harness.intervals import t_quantile


@pytest.mark.parametrize("df, t", [(1, 12.706), (2, 4.303), (4, 2.776), (30, 2.042)])
def test_t_quantiles_equal_the_tables(df, t):
    assert t_quantile(df) == pytest.approx(t, abs=1e-3)


def write_run(folder, seed, lr, scores):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"seed": seed, "lr": lr, "out_dir": str(folder)}))
    rows = [{"step": i, "time/step": 1, "eval/$x_$/pass@1": score} for i, score in enumerate(scores)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 9, "half')


def test_existing_runs_are_grouped_and_paired_at_their_last_shared_step(tmp_path, capsys):
    for seed, score in enumerate([0.1, 0.5, 0.9]):
        write_run(tmp_path / f"a{seed}", seed, 1, [0, score, 7])
        write_run(tmp_path / f"b{2 - seed}", seed, 2, [0, score + 0.01 * (seed + 1)])
    compare.main([f"--runs={tmp_path}/a*,{tmp_path}/b*", f"--out_dir={tmp_path}/out"])
    output = capsys.readouterr().out
    assert "at step 1" in output and "0.5000 ± 0.9937" in output and "+0.0200 ± 0.0248" in output
    results = json.loads((tmp_path / "out/results.json").read_text())["eval/$x_$/pass@1"]
    assert results["by_arm_and_seed"]["a0"] == {"0": 0.1, "1": 0.5, "2": 0.9}
    assert next((tmp_path / "out").glob("*.png")).read_bytes().startswith(b"\x89PNG")


def arms_of(root, configs):
    for name, config in configs.items():
        (root / name).mkdir(parents=True)
        (root / name / "config.json").write_text(json.dumps({"lr": 1, "out_dir": name} | config))
    arms = group_into_arms([StoredRun.read(root / name) for name in configs])
    return [[run.folder.relative_to(root).as_posix() for run in runs] for runs in arms.values()]


@pytest.mark.parametrize("names", [("a0", "a1"), ("grpo/seed0", "grpo/seed1")])
def test_speed_memory_logs_and_bookkeeping_do_not_split_an_arm(tmp_path, names):
    old = dict(seed=0, cuda_graphs=False, micro_batch_tokens=896, save_every=5, run_id="a", format=1, working_dir="/a")
    new = dict(seed=1, cuda_graphs=True, micro_batch_tokens=256, save_every=9, run_id="b", format=2, working_dir="/b")
    old |= dict(data_record={"crc": 1}, changes=[])
    new |= dict(data_record={"crc": 2}, changes=[{"setting": "eval_limit"}], tensorboard=True)
    assert arms_of(tmp_path, dict(zip(names, (old, new), strict=True))) == [list(names)]


@pytest.mark.parametrize(
    "name, before, after",
    [("lr", 1, 2), ("data_crc32", 1, 2), ("a_forks_flag", 1, 2), ("changes", [], [{"setting": "lr", "from": 3}])],
)
def test_what_changes_the_results_splits_an_arm(tmp_path, name, before, after):
    assert arms_of(tmp_path, {"a": {"seed": 0, name: before}, "b": {"seed": 1, name: after}}) == [["a"], ["b"]]


def test_the_same_seeds_under_two_speed_settings_are_two_arms(tmp_path):
    configs = {f"{dtype}-{seed}": dict(seed=seed, dtype=dtype) for dtype in ("bf", "fp") for seed in (0, 1)}
    assert arms_of(tmp_path, configs) == [["bf-0", "bf-1"], ["fp-0", "fp-1"]]


def test_arms_train_on_the_same_problems_and_one_run_gets_a_dashboard(tiny, tmp_path):
    common = shlex.join(flags(tiny, "unused", eval_every=2, sample_groups=4))
    arms = "grpo: --bicc=false --rcc=false; both:"
    compare.main([f"--common={common}", f"--arms={arms}", "--seeds=3", "--jobs=2", f"--out_dir={tmp_path}"])
    a, b = (tmp_path / arm / "seed3" for arm in ("grpo", "both"))
    assert {(r["step"], r["source"]) for r in log(a, "samples")} == {
        (r["step"], r["source"]) for r in log(b, "samples")
    }
    assert "rcc/cov" in log(b)[-1] and "rcc/cov" not in log(a)[-1]
    results = json.loads((tmp_path / "results.json").read_text())["eval/arithmetic/pass@1"]
    assert results["by_arm_and_seed"]["both"] == {"3": log(b)[-1]["eval/arithmetic/pass@1"]}
    compare.main([f"--runs={a}", f"--out_dir={tmp_path}"])
    assert (tmp_path / "dashboard.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("jobs", [1, 2])
def test_after_a_failed_run_no_other_starts(tmp_path, jobs):
    words = [f"--common=--data={tmp_path}/absent.csv", "--arms=a:", "--seeds=0,1,2", f"--jobs={jobs}"]
    with pytest.raises(SystemExit, match="seed[01] ended with exit code 1"):
        compare.main([*words, f"--out_dir={tmp_path}"])
    assert not (tmp_path / "a/seed2").exists()
    assert jobs == 1 or "absent.csv" in (tmp_path / "a/seed0/output.txt").read_text()


def test_sigterm_saves_every_running_arm(tiny, tmp_path):
    common = shlex.join(flags(tiny, "unused", max_steps=10**6, save_every=0))
    words = [f"--common={common}", "--arms=a:", "--seeds=0,1,2", "--jobs=2", f"--out_dir={tmp_path}"]
    folders = [tmp_path / "a" / name for name in ("seed0", "seed1")]
    with subprocess.Popen([sys.executable, ROOT / "compare.py", *words], stderr=subprocess.PIPE, text=True) as parent:
        while parent.poll() is None and not all(read_log(folder / "metrics.jsonl") for folder in folders):
            time.sleep(0.2)
        parent.terminate()
        assert "repeating the command resumes" in parent.stderr.read()
    assert all(any(folder.glob("checkpoints/step-*")) for folder in folders) and not (tmp_path / "a/seed2").exists()


@pytest.mark.parametrize(
    "word, message",
    [
        ("--arms=a: --lr=1; b: --bic=false", "arm b: unknown setting --bic"),
        ("--arms=a:; b: --group_size=1", "arm b: --group_size must be"),
        ("--arms=--lr=1", "name: flags"),
        ("--arms=a:; a:", "distinct"),
        ("--seeds=1-3", "--seeds"),
        ("--runs=absent", "not a run folder"),
    ],
)
def test_bad_input_is_named_before_any_run(tmp_path, word, message):
    with pytest.raises(SystemExit, match=message):
        compare.main([word, f"--out_dir={tmp_path}"])
    assert not any(tmp_path.iterdir())
