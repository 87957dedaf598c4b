"""The study's part `gradients`: gradient.py at three sizes, baselines.py on a short run, and their report."""

import shlex
import shutil
from pathlib import Path

import numpy as np

import plots
from checkpoint import write_json
from launch import train_all
from pretrained import read_json
from study import baselines, gradient
from study.tasks import _write_harder

_SMOL = "--model=HuggingFaceTB/SmolLM2-{}-Instruct"
_SIZES = {"135M": 0.135, "360M": 0.36, "1.7B": 1.7}
_SHOWN = ["grpo", "before_question/paper", "after_question/paper", "after_prompt/paper", "rlcsd"]


def _measurements(tasks: Path) -> dict[str, tuple[str, list[str]]]:
    """train.py's flags on top of config/equations.py, and gradient.py's own."""
    arms = "--arms=" + ",".join([*gradient._BICC, "rlcsd", "parting"])
    own = ["--samples=64", arms]
    products, long, worked = (
        shlex.quote(f"--data={tasks}/{name}.jsonl") for name in ("products", "long-products", "worked")
    )
    return {
        "screen": ("--data=equations-validation --seed=100", ["--problems=32", "--arms=" + ",".join(gradient._FORMS)]),
        "135M": ("--dual_clip=10", [*own, "--problems=64"]),
        "360M": (f"--dual_clip=10 {_SMOL.format('360M')} {products} --instruction=", [*own, "--problems=16"]),
        "1.7B": (f"--dual_clip=10 {_SMOL.format('1.7B')} {long} --instruction= --cache_gb=3", [*own, "--problems=12"]),
        "worked": (f"--dual_clip=10 {worked} --instruction= --max_new_tokens=72", [arms, "--problems=12"]),
    }


def _measure(root: Path, dtype: str) -> None:
    folder = root / "gradients"
    _write_harder(root / "tasks")
    for name, (flags, own) in _measurements(root / "tasks").items():
        print(f"== {folder / name}", flush=True)
        gradient.main([f"--common=config/equations.py --dtype={dtype} {flags}", *own, f"--out_dir={folder / name}"])
    if not (folder / "baselines/baselines.json").is_file():
        # π_θ is two updates past π_old, and twenty-two past π_ref.
        flags, run = "config/equations.py --bicc=false --minibatches=2", folder / "off-policy"
        list(train_all({run: [*flags.split(), "--max_steps=11", "--save_every=10", "--eval_every=0"]}))
        policies = f"--old={run}/checkpoints/step-000010", f"--new={run}/checkpoints/step-000011"
        baselines.main([f"--common={flags}", *policies, f"--out_dir={folder}/baselines"])
        for name in ("model", "checkpoints"):
            shutil.rmtree(run / name)


def _plot(results: dict[str, dict], path: Path) -> None:
    sizes = [size for size in _SIZES if size in results]
    with plots._panels(path, 1, 2) as panels:
        for panel, kind, title in zip(panels, ("mean", "step"), ("the mean gradient", "one step's"), strict=True):
            for i, arm in enumerate(_SHOWN):
                cosine, low, high = (
                    np.array([results[size]["arms"][arm][kind] for size in sizes], float).reshape(-1, 3).T
                )
                x = [_SIZES[size] * 1.03 ** (i - 2) for size in sizes]  # apart, so that the intervals show
                (line,) = panel.plot(x, cosine, "o-", label=arm.replace("/paper", " (BiCC)"))
                panel.vlines(x, low, high, color=line.get_color())
            panel.set(xscale="log", title=title, xlabel="SmolLM2-Instruct", ylabel="cosine with the true gradient")
            panel.set_xticks([_SIZES[size] for size in sizes], sizes)
            panel.minorticks_off()
        panels[0].legend(fontsize="small", loc="center right", bbox_to_anchor=(1, 0.6))


def _report(folder: Path) -> str:
    """Of the measurements that have finished; empty if none has."""
    results = {
        name: read_json(path) for name in _measurements(folder) if (path := folder / name / "cosines.json").is_file()
    }
    text = "".join(f"## {name}\n\n{gradient._text(result)}\n" for name, result in results.items())
    if results:
        _plot(results, folder / "cosines.png")
        if (path := folder / "baselines/baselines.json").is_file():
            results["baselines"] = read_json(path)
            text += f"## baselines\n\n{baselines._text(results['baselines'])}"
        write_json(folder / "gradients.json", results)
    return text
