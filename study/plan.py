"""What the study trains: each part's task, arms and seeds."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path

SMALL_MODEL = "small-model"  # its folder, beside the runs
SEARCH_SEED = 100  # of the learning-rate search, which is scored on the validation set

_GRPO, _BICC = "--bicc=false --rcc=false", "--bicc=true --rcc=false"
_RCC, _BOTH = "--bicc=false --rcc=true", "--bicc=true --rcc=true"
_MAIN = {"grpo": _GRPO, "bicc": _BICC, "rcc": _RCC, "both": _BOTH, "control": f"{_RCC} --rcc_delta=zero"}
_PAPER_ABLATIONS = {
    "grpo-G2": f"{_GRPO} --group_size=2",
    "bicc-G2": f"{_BICC} --group_size=2",
    "bicc-share20": f"{_BICC} --context_share=0.2",
    "bicc-share60": f"{_BICC} --context_share=0.6",
} | {
    f"{algo}{suffix}": f"{flags} --algo={algo}"
    for algo in ("drgrpo", "dapo", "gspo", "gmpo", "aspo")
    for suffix, flags in (("", _GRPO), ("-bicc", _BICC))
}
_OUR_ABLATIONS = {
    "rcc-sum": f"{_RCC} --rcc_delta=sum",
    "both-sum": f"{_BOTH} --rcc_delta=sum",
    "both-conditioned": f"{_BOTH} --rcc_delta=conditioned",
    "bicc-conditioned": f"{_BICC} --bicc_form=conditioned",
    "bicc-weight": f"{_BICC} --bicc_form=weight",
    "bicc-unrelated": f"{_BICC} --unrelated_context=true",
}
CONTRASTS = {  # beyond each arm's difference from its baseline
    "RCC's covariance alone: rcc − control": {"rcc": 1, "control": -1},
    "RCC's covariance alone, off-policy: rcc − rcc-control": {"rcc": 1, "rcc-control": -1},
    "the same question's answers against another's: bicc − bicc-unrelated": {"bicc": 1, "bicc-unrelated": -1},
    "BiCC's gain at G = 8 − at G = 2": {"bicc": 1, "grpo": -1, "bicc-G2": -1, "grpo-G2": 1},
    "40% context − 20%": {"bicc": 1, "bicc-share20": -1},
    "40% context − 60%": {"bicc": 1, "bicc-share60": -1},
}
# Evaluation draws from the very policy that is trained: temperature 1, and no top-p.
_ON_CPU = "--instruction= --strict=false --warmup_steps=2 --save_every=0 --eval_temperature=1 --eval_top_p=1"
_RECIPES = {"grpo-parting": ["-m", "examples.parting"]}  # what runs these arms, in place of train.py


def baseline(arm: str) -> str:
    """The arm to compare with: GRPO, or for a BiCC arm the plain one with its objective and group size."""
    return "grpo-G2" if arm == "bicc-G2" else arm.removesuffix("-bicc") if arm.endswith("-bicc") else "grpo"


@dataclass(frozen=True)
class Part:
    name: str
    common: list[str]  # presets and flags of every run
    arms: dict[str, str]
    seeds: range
    variance_every: int  # in the arms rcc and both
    built_in: bool = False  # on one of the two small tasks, and not a preset's
    rates: tuple[float, ...] = ()  # with none, the preset's own is used
    searched: tuple[str, ...] = ()  # arms that try each rate. Another arm x-y takes x's rate, or else the first's.
    validation: list[str] = field(default_factory=list)  # flags that score the search

    def flags(self, arm: str, seed: int, rate: float | None, search: bool = False) -> list[str]:
        flags = [*self.common, *shlex.split(self.arms[arm]), f"--seed={seed}", *([f"--lr={rate}"] if rate else [])]
        flags.append(f"--eval_at_start={arm == 'grpo' and not search}")  # every arm starts with the same score
        if search:
            return flags + self.validation
        return flags + [f"--variance_every={self.variance_every}"] * (arm in ("rcc", "both"))


def _task(folder: Path, flags: str) -> tuple[list[str], list[str]]:
    files = [f"--data={folder}/train.jsonl", f"--eval_data={folder}/test.jsonl"]
    return [*files, *_ON_CPU.split(), *flags.split()], [f"--eval_data={folder}/validation.jsonl"]


def equations(root: Path) -> Part:
    """SmolLM2-135M-Instruct on one-line sums and products."""
    flags = "--max_new_tokens=16 --prompts_per_step=4 --max_steps=20 --eval_every=20 --eval_samples=4"
    common, validation = _task(root / "tasks/equations", flags)
    arms = _MAIN | {"both_at_grpo_lr": _BOTH, "bicc-unrelated": _OUR_ABLATIONS["bicc-unrelated"]}
    return Part("equations", common, arms, range(5), 10, True, (3e-6, 1e-5, 3e-5), tuple(_MAIN), validation)


def _training(root: Path) -> Part:
    """The same task with one dual clip in all arms: BiCC in each place, RCC off-policy, and the paper's preset."""
    old, twice = equations(root), f"{_RCC} --minibatches=2"
    arms = {
        "grpo": _GRPO,
        "bicc-before_question": f"{_BICC} --context_place=before_question",
        "bicc": f"{_BICC} --context_place=after_question",
        "bicc-after_prompt": f"{_BICC} --context_place=after_prompt",
        "rcc": twice,
        "rcc-control": f"{twice} --rcc_delta=zero",
        "both": "config/paper.py",
        "grpo-parting": _GRPO,
    }
    common, rates = [*old.common, "--dual_clip=10", "--dual_clip_always=true"], (1e-6, 3e-6, 1e-5, 3e-5)
    searched, validation = ("grpo", "bicc", "rcc", "both"), [*old.validation, "--eval_samples=2"]
    return Part("training", common, arms, range(8), 0, True, rates, searched, validation)


def chains(root: Path) -> Part:
    """The model of pretrain.py on chains of sums."""
    flags = "--max_new_tokens=30 --prompts_per_step=8 --max_steps=40 --eval_every=10 --eval_samples=2"
    common, validation = _task(root / "tasks/chains", flags)
    arms = _MAIN | _PAPER_ABLATIONS | _OUR_ABLATIONS
    model = f"--model={root / SMALL_MODEL}"
    return Part("chains", [model, *common], arms, range(3), 5, True, (1e-4, 3e-4, 1e-3), ("grpo",), validation)


def paper(preset: str) -> Part:
    """The paper's tables and method, with the model, data, benchmarks and learning rate of a preset.

    The paper's two models get its number of steps, and any other preset keeps its own.
    """
    steps = ["--max_steps=3000"] * (Path(preset).stem in ("qwen3_4b", "phi4_mini"))
    return Part(Path(preset).stem, [preset, "config/paper.py", *steps], _MAIN | _PAPER_ABLATIONS, range(1), 50)
