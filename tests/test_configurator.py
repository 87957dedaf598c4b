import runpy

import pytest
from tiny import ROOT
from torch.distributed.run import get_args_parser

import configurator
import eval as evaluation
import train


def parse(*argv):
    return configurator.parse(vars(train), argv)


def test_flags_beat_presets_wherever_they_stand(tmp_path):
    (tmp_path / "a.py").write_bytes('\ufeff"""Mine."""\r\nlr = 1  # ε\r\nseed: int = 2\r\nbicc = False\r\n'.encode())
    (tmp_path / "b.py").write_text("seed = 3\nclip_low = None")
    values = parse("--lr", "3e-6", str(tmp_path / "a.py"), "--rcc=FALSE", str(tmp_path / "b.py"), "--cuda_graphs")
    assert values == dict(lr=3e-6, seed=3, bicc=False, rcc=False, clip_low=None, cuda_graphs=True)


def test_a_bare_boolean_flag_leaves_the_preset_after_it():
    preset = configurator.read_preset("gsm8k")
    booleans = [name for name, (kind, _) in configurator._declared(vars(train)).items() if "bool" in str(kind)]
    assert {"dry_run", "thinking"} < set(booleans)
    for name in booleans:
        assert parse(f"--{name}", "config/gsm8k.py") == preset | {name: True}
    words = ["--bicc", "False", "--rcc", "true", "--thinking", "auto", "--strict=false", "--compile", "--kernels", "0"]
    assert parse(*words) == dict(bicc=False, rcc=True, thinking=None, strict=False, compile=True, kernels=False)


@pytest.mark.parametrize(
    "word, message",
    [
        ("--group-size=4", "did you mean --group_size"),
        ("--temp=1", "unknown setting --temp"),
        ("--top_p=0.9", "did you mean --eval_top_p"),
        ("--algo=ppo", "one of grpo, drgrpo"),
        ("--bicc=maybe", "true or false"),
        ("--max_steps=1.5", "whole number"),
        ("--lr=nan", "finite number"),
        ("--lr=1+1", "finite number"),
        ("--lr", "expected one argument"),
        ("config/absent.py", "a preset that ships"),
    ],
)
def test_mistakes_are_named(word, message):
    with pytest.raises(ValueError, match=message):
        parse(word)


@pytest.mark.parametrize("text, message", [("lr = print()", ":1: a preset"), ("\nlr = =", ":2:"), ("lrr = 1", "--lr")])
def test_a_preset_is_never_run(tmp_path, text, message):
    (tmp_path / "p.py").write_text(text)
    with pytest.raises(ValueError, match=message):
        parse(str(tmp_path / "p.py"))


def test_shipped_presets_are_found_from_anywhere(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for path in (ROOT / "config").glob("*.py"):
        assert parse(f"config/{path.name}") == parse(path.stem) != {}


@pytest.mark.parametrize("script", [train, evaluation])
def test_every_flag_has_help_and_passes_torchrun(script, capsys):
    settings = configurator._declared(vars(script))
    assert all(comment for _, comment in settings.values())
    for name in settings:
        for words in ([f"--{name}=1"], [f"--{name}", "1"]):
            assert get_args_parser().parse_args(["train.py", *words]).training_script_args == words
    with pytest.raises(SystemExit):
        script.main(["--help"])
    assert "in place of the built-in verifier" in " ".join(capsys.readouterr().out.split())


def test_a_tilde_means_home(monkeypatch):
    monkeypatch.setenv("HOME", "/home/x")
    assert parse("--eval_data=~/a.csv,~/b.csv") == {"eval_data": "/home/x/a.csv,/home/x/b.csv"}


@pytest.mark.parametrize("first_line", ["", "from __future__ import annotations"])
def test_types_are_found_in_globals_without_annotations_as_on_python_3_14(tmp_path, first_line):
    lines = [first_line, "from typing import Literal", "Mode = Literal['a', 'b']", "mode: Mode = 'a'  # which"]
    (tmp_path / "script.py").write_text("\n".join([*lines, "size: int | None = None  # how many"]))
    script = runpy.run_path(str(tmp_path / "script.py"))
    script.pop("__annotations__", None)
    assert configurator.parse(script, ["--mode=b", "--size=3"]) == {"mode": "b", "size": 3}
    with pytest.raises(ValueError, match="one of a, b"):
        configurator.parse(script, ["--mode=c"])
