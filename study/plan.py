"""What the study trains: each part's task, arms and seeds."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path

from compare import plan_runs

SMALL_MODEL = "small-model"  # its folder, beside the runs
SEARCH_SEED = 100  # of the learning-rate search, which is scored on the validation set

_GRPO = "--bicc=false --rcc=false"
_BICC = "--bicc=true --rcc=false"
_RCC = "--bicc=false --rcc=true"
SHARE_ABLATIONS = {"bicc-share20": f"{_BICC} --context_share=0.2", "bicc-share60": f"{_BICC} --context_share=0.6"}
_PAPER_ARMS = {
    "grpo": _GRPO,
    "bicc": _BICC,
    "rcc": _RCC,
    "both": "--bicc=true --rcc=true",
    "control": f"{_RCC} --rcc_delta=zero",
    "grpo-G2": f"{_GRPO} --group_size=2",
    "bicc-G2": f"{_BICC} --group_size=2",
    **SHARE_ABLATIONS,
}
for _algo in ("drgrpo", "dapo", "gspo", "gmpo", "aspo"):
    _PAPER_ARMS[_algo] = f"{_GRPO} --algo={_algo}"
    _PAPER_ARMS[f"{_algo}-bicc"] = f"{_BICC} --algo={_algo}"
CONTRASTS = {  # beyond each arm's difference from its baseline
    "RCC's covariance alone: rcc − control": {"rcc": 1, "control": -1},
    "RCC's covariance alone, off-policy: rcc − rcc-control": {"rcc": 1, "rcc-control": -1},
    "BiCC's gain at G = 8 − at G = 2": {"bicc": 1, "grpo": -1, "bicc-G2": -1, "grpo-G2": 1},
    "40% context − 20%": {"bicc": 1, "bicc-share20": -1},
    "40% context − 60%": {"bicc": 1, "bicc-share60": -1},
}
# Evaluation draws from the very policy that is trained: temperature 1, and no top-p.
_ON_CPU = "--instruction= --strict=false --warmup_steps=2 --save_every=0 --eval_temperature=1 --eval_top_p=1"
RECIPES = {"grpo-parting": ["-m", "examples.parting"], "grpo-sdpo": ["-m", "examples.sdpo"]}  # in place of train.py
VARIANCE_ARMS = ("rcc", "both")  # these also measure the gradient's variance
PAPER_MATH500 = {  # the paper's pass@1 in percent, by preset and arm, as summaries of the paper give it
    "qwen3_4b": {"grpo": 91.4, "bicc": 92.2, "dapo": 92.5, "dapo-bicc": 93.1, "gspo": 92.6, "gspo-bicc": 92.9},
    "phi4_mini": {"grpo": 76.2, "bicc": 78.1, "dapo": 78.0, "dapo-bicc": 79.0, "gspo": 78.6, "gspo-bicc": 79.2},
}
_PAPER_STEPS = 3000


def baseline(arm: str) -> str:
    """The arm to compare with: GRPO, or for a BiCC arm the plain one with its objective and group size."""
    if arm == "bicc-G2":
        return "grpo-G2"
    if arm.endswith("-bicc"):
        return arm.removesuffix("-bicc")
    return "grpo"


@dataclass(frozen=True)
class Part:
    name: str
    common: list[str]  # presets and flags of every run
    arms: dict[str, str]
    seeds: range
    variance_every: int = 0  # in the VARIANCE_ARMS
    built_in: bool = False  # on one of the two small tasks, and not a preset's
    rates: tuple[float, ...] = ()  # learning rates to search; with none, the preset's own is used
    searched: tuple[str, ...] = ()  # arms that try each of them. Another arm x-y takes x's, or else the first's.
    validation: list[str] = field(default_factory=list)  # flags that score the search
    overrides: list[str] = field(default_factory=list)  # the user's flags, which win over an arm's own

    def flags(self, arm: str, rate: float | None = None, search: bool = False) -> list[str]:
        flags = [*self.common, *shlex.split(self.arms[arm])]
        if rate:
            flags.append(f"--lr={rate}")
        flags.append(f"--eval_at_start={arm == 'grpo' and not search}")  # every arm starts with the same score
        if search:
            flags += self.validation
        elif arm in VARIANCE_ARMS:
            flags.append(f"--variance_every={self.variance_every}")
        return flags + self.overrides

    def runs(self, root: Path, rates: dict[str, float]) -> dict[Path, list[str]]:
        """An arm that `rates` lacks has the preset's learning rate."""
        flags_by_arm = {arm: shlex.join(self.flags(arm, rates.get(arm))) for arm in self.arms}
        return plan_runs(root / self.name, flags_by_arm, self.seeds)


def _task_flags(folder: Path) -> list[str]:
    return [f"--data={folder}/train.jsonl", f"--eval_data={folder}/test.jsonl", *_ON_CPU.split()]


def training(root: Path) -> Part:
    """SmolLM2-135M-Instruct on one-line sums and products. All arms but `defaults` have the same dual clip."""
    folder = root / "tasks/equations"
    sizes = "--max_new_tokens=16 --prompts_per_step=4 --max_steps=20 --eval_every=20 --eval_samples=4"
    off_policy_rcc = f"{_RCC} --minibatches=2"
    return Part(
        name="training",
        common=[*_task_flags(folder), *sizes.split(), "--dual_clip=10", "--dual_clip_always=true"],
        arms={
            "grpo": _GRPO,
            "bicc-before_question": f"{_BICC} --context_place=before_question",
            "bicc": f"{_BICC} --context_place=after_question",
            "bicc-after_prompt": f"{_BICC} --context_place=after_prompt",
            "rcc": off_policy_rcc,
            "rcc-control": f"{off_policy_rcc} --rcc_delta=zero",
            "defaults": "--dual_clip=3 --dual_clip_always=false",
            "both": "config/paper.py",
            "grpo-parting": _GRPO,
            "grpo-sdpo": _GRPO,
        },
        seeds=range(8),
        built_in=True,
        rates=(1e-6, 3e-6, 1e-5, 3e-5),
        searched=("bicc", "grpo", "rcc"),
        validation=[f"--eval_data={folder}/validation.jsonl", "--eval_samples=2"],
    )


def chains(root: Path) -> Part:
    """The model of pretrain.py on chains of sums."""
    folder = root / "tasks/chains"
    sizes = "--max_new_tokens=30 --prompts_per_step=8 --max_steps=40 --eval_every=10 --eval_samples=2"
    return Part(
        name="chains",
        common=[f"--model={root / SMALL_MODEL}", *_task_flags(folder), *sizes.split()],
        arms={arm: flags for arm, flags in _PAPER_ARMS.items() if arm != "both"},
        seeds=range(3),
        built_in=True,
        rates=(1e-4, 3e-4, 1e-3),
        searched=("grpo",),
        validation=[f"--eval_data={folder}/validation.jsonl"],
    )


def paper(preset: str) -> Part:
    """The paper's tables and method, with the model, data, benchmarks and learning rate of a preset.

    The paper's two models get its number of steps, and any other preset keeps its own.
    """
    name = Path(preset).stem
    common = [preset, "config/paper.py"]
    arms = dict(_PAPER_ARMS)
    if name in PAPER_MATH500:
        common += [f"--max_steps={_PAPER_STEPS}", "--save_every=250", "--keep_checkpoints=1"]
        common.append("--cache_gb=37")  # with this cache, sampling too leaves a tenth of an 80 GB card to spare
        # Evaluation adds less than a fifth to an arm's sampling. In groups of 2, that allows only the final scores.
        common += ["--eval_samples=32", "--eval_every=500"]
        for arm in ("grpo-G2", "bicc-G2"):
            arms[arm] += f" --eval_every={_PAPER_STEPS}"
    return Part(name, common, arms, seeds=range(1), variance_every=50)
