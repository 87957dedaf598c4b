import html
import re
import resource
import shutil
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.util.tensor_util import make_ndarray
from tiny import flags, log

import train
from harness import plots, trackers
from harness.plots import drawn_by_us
from harness.trackers import Trackers, _group_markdown

PLAIN = {"run_id": "a1", "tensorboard": False, "wandb_project": ""}


def read_board(out_dir):
    """Each tag's steps and values, as TensorBoard's own reader finds them."""
    events = plugin_event_accumulator.EventAccumulator(str(out_dir / "tensorboard"))
    events.Reload()
    board = {}
    for tag in events.Tags()["tensors"]:
        board[tag] = [(event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(tag)]
    return board


def test_tensorboard_equals_the_log_after_a_resume_that_repeats_steps(tiny, tmp_path):
    settings = dict(eval_every=1, eval_limit=1, save_every=1, keep_checkpoints=9, sample_groups=1)
    train.main(flags(tiny, tmp_path, max_steps=1, **settings))
    train.main(flags(tiny, tmp_path, max_steps=4, tensorboard=True, **settings))
    for step in (3, 4):  # as if a kill had come before these were saved
        shutil.rmtree(tmp_path / f"checkpoints/step-00000{step}")
    (tmp_path / "summary.json").unlink()
    train.main(flags(tiny, tmp_path, max_steps=3, tensorboard=True, **settings))

    board = read_board(tmp_path)
    for name in ("reward", "entropy", "eval/arithmetic/pass@1"):
        assert board[name] == [(row["step"], pytest.approx(row[name])) for row in log(tmp_path) if name in row]
    assert [step for step, _ in board["eval/arithmetic/pass@1"]] == [0, 1, 2, 3]
    texts = board["samples/group0/text_summary"]
    assert texts == [(group["step"], _group_markdown(group).encode()) for group in log(tmp_path, "samples")[1:]]


@pytest.mark.parametrize(
    "text",
    [
        "3**n * 2**n and _x_ \\boxed{1} &amp;",
        "<think>a</think> <img src=x> ![a](b.png) [c](d)",
        "```\n# a heading\n```\n**bold**\n````",
        "a\r```\r| x | y |\n|---|---|\n~~~",
        "",
    ],
)
def test_tensorboard_renders_model_text_as_it_is(text):
    answer = dict(text=text, right=None, reward=None, advantage=None, length=3, finished=False)
    page = markdown_to_safe_html(_group_markdown(dict(prompt=text, gold=text, answers=[answer])))
    blocks = re.findall(r"<pre><code>(.*?)\n?</code></pre>", page, re.DOTALL)
    assert [html.unescape(block) for block in blocks] == [text.replace("\r", "\n")] * 3
    assert set(re.findall(r"<(\w+)", page)) == {"p", "strong", "pre", "code"}
    assert "no reward" in page and "wrong" not in page


def without(package, monkeypatch):
    """As if it were not installed, and the current folder held a folder of that name."""
    for name in [name for name in sys.modules if name.startswith(f"{package}.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, SimpleNamespace(__path__=[], __spec__=None))


@pytest.mark.parametrize("package, flag", [("tensorboard", "tensorboard"), ("wandb", "wandb_project")])
def test_a_missing_package_is_named_before_anything_is_written(tiny, tmp_path, monkeypatch, package, flag):
    without(package, monkeypatch)
    with pytest.raises(SystemExit, match=f"--{flag} needs `pip install {package}`"):
        train.main(flags(tiny, tmp_path / "out", **{flag: "true"}))
    assert not any(tmp_path.iterdir())


def test_without_matplotlib_a_run_says_nothing_and_a_comparison_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("BICC_RCC_CURVES", "1")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "reward": 1}\n')
    with Trackers(tmp_path, PLAIN, 0):
        pass
    assert capsys.readouterr().out == "" and [path.name for path in tmp_path.iterdir()] == ["metrics.jsonl"]
    with pytest.raises(ValueError, match="pip install matplotlib"):
        plots.require_matplotlib()


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_gives_one_line_and_tensorboard_keeps_its_steps(tmp_path, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with Trackers(tmp_path, PLAIN | {"tensorboard": True}, 1) as views:
        views.log({"step": 1, "reward": 0.5})
        (events,) = (tmp_path / "tensorboard").iterdir()
        resource.setrlimit(resource.RLIMIT_FSIZE, (events.stat().st_size + 10, limits[1]))
        try:
            views.log({"step": 2, "reward": 0.25})
            views.log({"step": 3, "reward": 0.75})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    warning = "warning: TensorBoard gets no more steps, and the run goes on: OSError(27, 'File too large')\n"
    assert capsys.readouterr() == (warning, "")
    with Trackers(tmp_path, PLAIN | {"tensorboard": True}, 2) as views:
        views.log({"step": 2, "reward": 0.25})
    assert read_board(tmp_path)["reward"] == [(1, 0.5), (2, 0.25)]


def test_the_views_pass_over_text(tmp_path, monkeypatch):
    wandb = Mock(Table=dict)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    row = {"step": 1, "reward": 0.5, "eval/a/grader": "verifier", "mine": "text", "kl": None}
    answer = dict(text="2", right=True, reward=1, advantage=0, length=3, finished=True)
    with Trackers(tmp_path, PLAIN | {"tensorboard": True, "wandb_project": "p"}, 0) as views:
        views.log(row, [dict(step=1, prompt="1+1?", gold="2", answers=[answer])])
    assert plots._panels_of([row]) == {"Reward": ["reward"]}
    assert read_board(tmp_path).keys() == {"reward", "samples/group0/text_summary", "custom_scalars__config__"}
    (sent,) = wandb.init.return_value.log.call_args.args
    assert sent.pop("samples")["data"] == [[1, "1+1?", "2", "2", 1, True, 0, None, None, 3]]
    assert sent == {"step": 1, "reward": 0.5}


def test_a_run_ends_with_its_picture(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("BICC_RCC_CURVES", "1")
    train.main(flags(tiny, tmp_path, eval_every=2, eval_limit=1))
    assert drawn_by_us(tmp_path / "curves.png")
    panels = plots._panels_of(log(tmp_path))
    drawn = set().union(*panels.values())
    assert drawn >= {"reward", "right", "eval/arithmetic/pass@1", "length", "cut", "entropy", "grad_norm", "rcc/cov"}
    assert {"log_w/right", "kl"} <= drawn
    assert all(name.startswith("reward/") for name, names in panels.items() if names == [name])


def test_each_custom_metric_has_an_axis_of_its_own():
    row = {"step": 1, "reward": 0.5, "reward/characters": 200, "reward/format": 1, "mine": 3, "kl": None, "lr": 1}
    assert list(plots._panels_of([row]).values()) == [["reward"], ["mine"], ["reward/characters"], ["reward/format"]]


def test_the_moving_average_is_centred():
    values = np.arange(30.0) ** 2
    expected = [values[max(0, i - 2) : i + 3].mean() for i in range(30)]
    assert plots._moving_average(values) == pytest.approx(expected)


@pytest.mark.parametrize("step_seconds, drawings", [(1, 7), (200, 1001)])
def test_drawing_takes_at_most_a_fiftieth_of_the_time(tmp_path, monkeypatch, step_seconds, drawings):
    clock, rows, drawn_at = [0.0], [], []

    def draw(rows, path):
        clock[0] += 3
        drawn_at.append(rows[-1]["step"])

    monkeypatch.setenv("BICC_RCC_CURVES", "1")
    monkeypatch.setattr(trackers, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(trackers, "draw_curves", draw)
    monkeypatch.setattr(trackers, "atomic", nullcontext)
    monkeypatch.setattr(trackers, "read_log", lambda path: rows)
    with Trackers(tmp_path, PLAIN, 0) as watcher:
        for step in range(1, 1001):
            clock[0] += step_seconds
            rows.append({"step": step})
            watcher.log(rows[-1])
    assert len(drawn_at) == pytest.approx(drawings, abs=1) and drawn_at[-1] == 1000


def test_a_users_own_picture_stays(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("BICC_RCC_CURVES", "1")
    (tmp_path / "curves.png").write_bytes(b"mine, of a bicc-rcc run")
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "reward": 1}\n')
    with Trackers(tmp_path, PLAIN, 0):
        pass
    assert (tmp_path / "curves.png").read_bytes() == b"mine, of a bicc-rcc run"
    assert "curves.png is not ours" in capsys.readouterr().out
