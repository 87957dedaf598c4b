"""The study's part `gradients`: gradient.py at three sizes, baselines.py on a short run, and their report."""

import json
import shlex
from pathlib import Path

import numpy as np

from compare import train_all
from harness.files import write_json
from harness.plots import panel_grid
from study import baselines, gradient
from study.disk import remove_weights
from study.tasks import write_harder

_SMOL = "--model=HuggingFaceTB/SmolLM2-{}-Instruct"
_SIZES = {"135M": 0.135, "360M": 0.36, "1.7B": 1.7}  # billions of parameters
_SPREAD = 1.03  # between the arms of one size on the plot, so that their intervals do not overlap
_SHOWN = ["grpo", "before_question/paper", "after_question/paper", "after_prompt/paper", "parting"]


def _measurements(tasks: Path) -> dict[str, tuple[str, list[str]]]:
    """train.py's flags on top of config/equations.py, and gradient.py's own."""
    products = shlex.quote(f"--data={tasks}/products.jsonl")
    long = shlex.quote(f"--data={tasks}/long-products.jsonl")
    worked = shlex.quote(f"--data={tasks}/worked.jsonl")
    return {
        "135M": ("", ["--samples=64", "--problems=64"]),
        "360M": (f"{_SMOL.format('360M')} {products} --instruction=", ["--samples=64", "--problems=16"]),
        "1.7B": (f"{_SMOL.format('1.7B')} {long} --instruction= --cache_gb=3", ["--samples=64", "--problems=12"]),
        "worked": (f"{worked} --instruction= --max_new_tokens=72", ["--problems=12"]),
    }


def measure(root: Path, dtype: str) -> None:
    folder = root / "gradients"
    write_harder(root / "tasks")
    for name, (flags, own) in _measurements(root / "tasks").items():
        print(f"== {folder / name}", flush=True)
        common = f"config/equations.py --dual_clip=10 --dtype={dtype} {flags}"
        gradient.main([f"--common={common}", *own, f"--out_dir={folder / name}"])
    if not (folder / "baselines/baselines.json").is_file():
        # π_θ is two updates past π_old, and twenty-two past π_ref.
        flags = "config/equations.py --bicc=false --minibatches=2"
        run = folder / "off-policy"
        list(train_all({run: [*flags.split(), "--max_steps=11", "--save_every=10", "--eval_every=0"]}))
        policies = f"--old={run}/checkpoints/step-000010", f"--new={run}/checkpoints/step-000011"
        baselines.main([f"--common={flags}", *policies, f"--out_dir={folder}/baselines"])
        remove_weights(run, keep="logs")


def _plot(results: dict[str, dict], path: Path) -> None:
    sizes = [size for size in _SIZES if size in results]
    with panel_grid(path, 1, 2) as panels:
        for panel, kind, title in zip(panels, ("mean", "step"), ("the mean gradient", "one step's"), strict=True):
            for index, arm in enumerate(_SHOWN):
                figures = np.array([results[size]["arms"][arm][kind] for size in sizes], float)
                cosine, low, high = figures.reshape(-1, 3).T
                shift = _SPREAD ** (index - len(_SHOWN) // 2)
                x = [_SIZES[size] * shift for size in sizes]
                (line,) = panel.plot(x, cosine, "o-", label=arm.replace("/paper", " (BiCC)"))
                panel.vlines(x, low, high, color=line.get_color())
            panel.set(xscale="log", title=title, xlabel="SmolLM2-Instruct", ylabel="cosine with the true gradient")
            panel.set_xticks([_SIZES[size] for size in sizes], sizes)
            panel.minorticks_off()
        panels[0].legend(fontsize="small", loc="center right", bbox_to_anchor=(1, 0.6))


def report(folder: Path) -> str:
    """Of the measurements that have finished; empty if none has."""
    results = {}
    text = ""
    for name in _measurements(folder):
        path = folder / name / "cosines.json"
        if path.is_file():
            results[name] = json.loads(path.read_bytes())
            text += f"## {name}\n\n{gradient.markdown(results[name])}\n"
    if not results:
        return ""
    _plot(results, folder / "cosines.png")
    path = folder / "baselines/baselines.json"
    if path.is_file():
        results["baselines"] = json.loads(path.read_bytes())
        text += f"## baselines\n\n{baselines.markdown(results['baselines'])}"
    write_json(folder / "gradients.json", results)
    return text
