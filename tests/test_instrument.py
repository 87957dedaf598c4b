"""study/gradient.py and study/baselines.py, against closed forms and the trainer itself."""

import json
import shutil
from itertools import product

import pytest
import torch
from tiny import CPU, ROOT, flags, relative_error, write_model

import train
import update
from engine.ranks import Ranks
from examples import parting
from pretrained import load_model
from study import baselines, cosines, gradient
from study.probe import Projection, load_task
from train import settings_from


@pytest.fixture(scope="module")
def task(tiny):
    return load_task(settings_from(flags(tiny, "unused", group_size=6, micro_batch_tokens=150, dual_clip=2)))


def test_the_projection_keeps_inner_products(tiny):
    full, probed, texts = load_model(tiny, CPU), load_model(tiny, CPU), [[5, 6, 7, 8], [5, 6, 9, 10], [40, 41, 42]]
    project, matrices = Projection(probed), [p for p in full.blocks.parameters() if p.dim() == 2]
    exact = torch.stack(
        [torch.cat([g.flatten() for g in torch.autograd.grad(full([[1]], [t]).sum(), matrices)]) for t in texts]
    )
    short = torch.stack([project(probed([[1]], [text]).sum()) for text in texts])
    assert relative_error(short @ short.T, exact @ exact.T) < 0.2


def test_each_arm_has_the_trainers_gradient(task, tiny):
    model, names = task.load(str(tiny)), ["grpo", *gradient.BICC_ARMS, "parting"]
    drawn = task.draw(model, [task.prompt(0)] * 3, [(0,), (1,), (2,)], 6)
    g = next(g for g in drawn if 1 < sum(answer.right for answer in g.answers) < 5)
    project = Projection(model)
    measured = gradient._arm_gradients(task, model, project, g, names)
    for name in names:
        place, _, form = name.partition("/")
        changes = dict(bicc=True, context_place=place, bicc_form=form) if form else dict(bicc=False)
        settings = task.grpo(**changes)
        (group,) = update.prepare([g], settings, task.chat, model, None)
        update.set_advantages([group], settings, model, Ranks())
        if name == "parting":
            for answer in group:
                answer.token_advantages = parting.token_advantages(answer, group, settings)
        model.zero_grad()
        update.backward(model, [group], settings, update.count([group], Ranks()), moved=False)
        expected = project(-sum((B * B.grad).sum() for B in project._weights))
        assert relative_error(measured[name], expected) < 1e-3, name


def test_the_true_gradient_is_that_of_the_expected_reward(tiny):
    task = load_task(settings_from(flags(tiny, "unused", max_new_tokens=1)))
    model, prompt = task.load(str(tiny)), task.prompt(0)
    (g,) = task.draw(model, [prompt], [(0,)], 4000)
    for answer in g.answers:
        answer.reward = float(answer.tokens[0] < 100)
    project = Projection(model)
    exact = project(model([prompt.ids] * 100, [[token] for token in range(100)]).exp().sum())
    a, b = gradient._true_halves(task, model, project, g)
    assert relative_error((a + b) / 2, exact) < 0.25 and not torch.equal(a, b)


def test_the_cosines_of_known_vectors():
    """Noise changes no mean's cosine, and shortens a step's as 1 / √(1 + noise² / groups)."""
    torch.manual_seed(0)
    t, other = torch.eye(400)[:2]

    def noise(size):
        return size * torch.randn(60, 2, 400) / 20

    found = cosines.cosines(t + noise(1), {"fair": 3 * (t + noise(4)), "biased": t + other + noise(0.1)}, 4)
    for arm, kind, expected in (("fair", "mean", 1), ("fair", "step", 5**-0.5), ("biased", "mean", 2**-0.5)):
        estimate, low, high = found["arms"][arm][kind]
        assert abs(estimate - expected) < 0.04 and low < estimate < high
    assert found["halves"][0] == pytest.approx(60 / 61, abs=0.01)


@pytest.mark.parametrize("p, moved", [(0.2, 0.3), (0.7, 0.6)])
def test_the_variances_of_a_coin(p, moved):
    """One token, right with chance p under π_old and `moved` under π_θ. The gradient is on the logit."""
    r = (torch.arange(10) < 10 * p).double()
    rho = torch.where(r > 0, moved / p, (1 - moved) / (1 - p))
    g, size = rho * (r - moved), 400
    pools = baselines._Pools(r[None], torch.outer(g, g)[None], {"δ": rho.log()[None]})
    found = {name: size * variance.item() for name, (variance, _) in baselines._moments(pools, size, 1).items()}
    # Importance weights keep E g = 0, so a large group's baseline acts as a constant b. Then, with s = π_θ(1 - π_θ),
    # G·variance is s²·((1 - b)² / p + b² / (1 - p) - 1), which is 0 at b = 1 - p.
    baseline = {"the group's mean": p, "RCC, δ, per group": p + 2 * p * (1 - p) * (rho[0] / rho[-1]).log().item()}
    for name, b in baseline.items():
        expected = (moved * (1 - moved)) ** 2 * ((1 - b) ** 2 / p + b**2 / (1 - p) - 1)
        assert found[name] == pytest.approx(expected, rel=0.08)
    assert found["the best constant"] < 1e-9


def test_no_constant_has_less_variance_than_the_best():
    torch.manual_seed(0)
    r, g = torch.tensor([[1.0, 0, 0, 1, 0], [1, 1, 1, 1, 1]]), torch.randn(2, 5, 3) + 2
    g[1] = 1  # a pool of one answer
    A = baselines._advantages(baselines._Pools(r, g @ g.mT, {}), torch.arange(5).expand(1, 2, 5), 1)
    first, second = A["the best constant"][0]
    variances = [((first + shift)[:, None] * g[0]).var(0).sum() for shift in (0, -0.01, 0.01)]
    assert variances[0] < min(variances[1:]) and not second.any()


def test_a_cosine_that_is_all_noise_is_undetermined():
    noise = torch.eye(4)[:, None] * torch.tensor([1.0, -1.0])[:, None]
    found = cosines.cosines(torch.ones(4, 2, 4), {"noise": noise}, 4)["arms"]["noise"]["mean"]
    assert cosines.shown(found) == "undetermined" and json.dumps(found, allow_nan=False)


def test_a_measurement_resumes_extends_and_keeps_to_its_folder(tiny, tmp_path_factory, tmp_path):
    tiny = shutil.copytree(tiny, tmp_path_factory.mktemp("copy") / "m")

    def measure(out, count, *more):
        common = f"--common=--model={tiny} --reward={ROOT}/tests/rewards.py:coin --max_new_tokens=4 --group_size=4"
        gradient.main(
            [common, "--samples=8", "--arms=parting", f"--problems={count}", f"--out_dir={tmp_path / out}", *more]
        )
        return (tmp_path / out / "cosines.json").read_text()

    assert measure("parts", 4) != measure("parts", 5) == measure("whole", 5)
    for (out, more), message in {("parts", "--groups=3"): "another groups", (".", "--groups=2"): "other files"}.items():
        with pytest.raises(SystemExit, match=message):
            measure(out, 5, more)
    with pytest.raises(SystemExit, match="--arms has 'bicc'"):
        measure("new", 5, "--arms=bicc")
    write_model(tiny, seed=1, tie_word_embeddings=True)
    with pytest.raises(SystemExit, match="another model"):
        measure("parts", 6)


def test_with_no_update_between_them_delta_against_the_old_policy_corrects_nothing(tiny, tmp_path):
    train.main(words := flags(tiny, tmp_path / "run", max_new_tokens=4, lr=0.01))
    policies = (f"--{name}={tmp_path}/run/checkpoints/step-000002" for name in ("old", "new"))
    baselines.main([f"--common={' '.join(words)}", *policies, "--problems=4", "--samples=8", f"--out_dir={tmp_path}/b"])
    found = json.loads((tmp_path / "b/baselines.json").read_text())["baselines"]
    for kind, pool in product(("mean", "sum"), ("per group", "pooled")):
        old, ref = (abs(found[f"RCC, {kind} δ against π_{name}, {pool}"]["variance"][0]) for name in ("old", "ref"))
        assert old < 0.001 < ref
