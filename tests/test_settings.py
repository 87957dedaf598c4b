"""A setting is one value. A change in the loop acts from then on, or else stops the run."""

import pytest
from tiny import config_of, flags, log, weights

import train


@pytest.fixture
def at_step(monkeypatch):
    """Has a fork's edit, a function of the run, made as the given step begins."""
    plain = train.next_problems

    def install(chosen, edit):
        def next_problems(run, step, attempt):
            if step == chosen:
                edit(run)
            return plain(run, step, attempt)

        monkeypatch.setattr(train, "next_problems", next_problems)

    return install


@pytest.mark.parametrize("through", ["the global", "settings"])
@pytest.mark.parametrize(
    "name, value", [("temperature", 3.0), ("group_size", 6), ("max_new_tokens", 3), ("rcc", False)]
)
def test_a_change_in_the_loop_equals_the_flag(tiny, tmp_path, at_step, through, name, value):
    default = getattr(train, name)
    train.main(flags(tiny, tmp_path / "flag", max_steps=1, **{name: value}))
    at_step(1, lambda run: setattr(train if through == "the global" else run.settings, name, value))
    train.main(flags(tiny, tmp_path / "loop", max_steps=1))
    assert weights(tmp_path / "loop") == weights(tmp_path / "flag")
    assert config_of(tmp_path / "loop")[name] != value  # so the same command still resumes the run
    assert getattr(train, name) == default


def test_a_change_acts_from_its_step_on(tiny, tmp_path, at_step):
    at_step(2, lambda run: setattr(train, "max_new_tokens", 1))
    train.main(flags(tiny, tmp_path, max_steps=3))
    first, *later = [row["length"] for row in log(tmp_path)]
    assert first > 1 and later == [1, 1]


@pytest.mark.parametrize("name, value", [("weight_decay", 0.1), ("instruction", "Be brief."), ("lora_rank", 2)])
def test_a_setting_that_only_the_start_reads_cannot_be_changed_in_silence(tiny, tmp_path, at_step, name, value):
    at_step(2, lambda run: setattr(train, name, value))
    with pytest.raises(SystemExit, match=f"{name} was changed in the loop"):
        train.main(flags(tiny, tmp_path, max_steps=3))
    assert [row["step"] for row in log(tmp_path)] == [1, 2]  # the check comes before anything more is sampled


def test_answers_cannot_be_made_longer_than_the_models_window(tiny, tmp_path, at_step):
    at_step(2, lambda run: setattr(train, "max_new_tokens", 8192))
    with pytest.raises(SystemExit, match="max_new_tokens was raised in the loop"):
        train.main(flags(tiny, tmp_path, max_steps=3))
