"""The whole path from groups to gradient, against one answer at a time on transformers' model."""

import weakref
from dataclasses import replace
from statistics import fmean, pstdev
from types import SimpleNamespace

import pytest
import torch
from tiny import CPU, END, graded, oracle, oracle_logp, relative_error, settings

import bicc
import update
from engine.chat import Chat, Problem
from engine.ranks import Ranks
from harness.metrics import StepReport, baseline_variances
from pretrained import load_model
from pretrained.decoder import hub_tensors
from rollout import Sampling, sample

NEW, T = 12, 0.8
METHOD = dict(temperature=T, max_new_tokens=NEW, micro_batch_tokens=150, context_share=0.1)
REWARDS = [[1, 0, 0, 1], [0.2, 0.2, 0.2, 0.2], [0, 0.6, 0.1, 0], [1, 1, 0.7, 1]]
COLUMNS = ("answers", "logps", "rewards")
EPS = dict(grpo=(0.2, 0.2), drgrpo=(0.2, 0.2), dapo=(0.2, 0.28), gspo=(3e-4, 4e-4), gmpo=(0.4, 0.4), aspo=(0.2, 0.2))
EPS["cispo"] = (1.0, 4.0)


def method(**changes):
    return settings(**METHOD | changes)


class World:
    """A reference, the policy that sampled, and the policy after an update: each as ours and as transformers'."""

    def __init__(self, folder):
        self.folder, self.chat, self.ours, self.theirs = folder, Chat(folder), {}, {}
        torch.manual_seed(0)
        model = load_model(folder, CPU)
        for name, drift in (("ref", 0), ("old", 0.03), ("new", 0.015)):
            for p in model.parameters():
                p.data += drift * torch.randn_like(p)
            self.ours[name], self.theirs[name] = load_model(folder, CPU), oracle(folder)
            self.ours[name].load_state_dict(model.state_dict())
            self.theirs[name].load_state_dict(dict(hub_tensors(model, folder)), strict=False)
            self.theirs[name].get_input_embeddings().padding_idx = None
        prompts = [self.chat.prompt(Problem("What is " + "1 + " * i + "2?", "")) for i in range(4)]
        sampling = Sampling(NEW, self.chat.stop_ids, T)
        groups = sample(self.ours["old"], [p.ids for p in prompts], [(i,) for i in range(4)], 4, sampling)
        self.groups = [
            SimpleNamespace(prompt=p, answers=[a.tokens for a in g], logps=[a.sampler_logp for a in g], rewards=r)
            for p, g, r in zip(prompts, groups, REWARDS, strict=True)
        ]
        self.tokens = sum(len(answer.tokens) for g in groups for answer in g)

    def records(self, m, sampled=None, model=None):
        self.graded = [graded(**vars(g)) for g in sampled or self.groups]
        model, reference = model or self.ours["old"], self.ours["ref"] if update.needs_reference(m) else None
        groups = update.prepare(self.graded, m, self.chat, model, reference)
        update.set_advantages(groups, m, model, Ranks())
        return groups

    def backward(self, m, groups, now="old"):
        self.ours[now].zero_grad()
        return update.backward(self.ours[now], groups, m, update.count(groups, Ranks()), moved=now != "old")

    def logged(self, m, groups, now="old"):
        report = StepReport(m)
        report.add_minibatch(groups, torch.zeros(1), moved=now != "old")
        report.add_sampler_gap(groups, self.ours["old"])
        return report.result(Ranks())

    def fast(self, m, now, groups=None):
        groups = groups or self.records(m)
        if now == "new":
            update.pin_old_policy([[], groups], m, self.ours["old"])
        return self.backward(m, groups, now), self.gradient(self.ours[now])

    def gradient(self, model):
        holder = load_model(self.folder, CPU)
        holder.load_state_dict({name: p.grad for name, p in model.named_parameters()})
        return torch.cat([g.flatten() for _, g in sorted(hub_tensors(holder, self.folder))])

    def context(self, g, i, unrelated=False):
        """Deal the budget out one token at a time, longest answer first."""
        source = self.groups[[x.prompt for x in self.groups].index(g.prompt) - 1] if unrelated else g
        others = [a for a, r in zip(source.answers, g.rewards, strict=True) if (r >= 0.5) != (g.rewards[i] >= 0.5)]
        others = [[t for t in a if t < 256 and not 200 <= t < 220] for a in others]
        left, taken = round(0.1 / 0.9 * (len(g.prompt.ids) + NEW)), [0] * len(others)
        for _ in range(NEW):
            for j in sorted(range(len(others)), key=lambda j: (len(others[j]), j), reverse=True):
                if left and taken[j] < len(others[j]):
                    taken[j], left = taken[j] + 1, left - 1
        context = []
        for part in filter(None, (a[:n] for a, n in zip(others, taken, strict=True))):
            context += self.chat.encode(bicc.SEPARATOR if context else bicc.OPENING) + part
        head = self.chat.encode("<|start|>user\n")
        return head + context + self.chat.encode(bicc.CLOSING) * bool(context) + g.prompt.ids[len(head) :]

    def naive(self, m, now, only=None):
        def logp(model, prefix, answer):
            with torch.set_grad_enabled(model is None):
                return oracle_logp(self.theirs[model or now], prefix, answer, T)

        lo, hi = EPS[m.algo]
        cap, total = 3.0 if m.bicc else 1e30, 0
        for g in self.groups if only is None else [self.groups[only]]:
            q, answers, r = g.prompt.ids, g.answers, list(g.rewards)
            contexts = [self.context(g, i, m.unrelated_context) if m.bicc else q for i in range(4)]
            if m.algo == "dapo":
                r = [x - max(0, len(o) - 0.8 * NEW) / (0.2 * NEW) for x, o in zip(r, answers, strict=True)]
            delta = []
            for o, c in zip(answers, contexts, strict=True):
                d = logp("old", c if m.rcc_delta == "conditioned" else q, o) - logp("ref", q, o)
                delta.append({"sum": d.sum().item(), "zero": 0}.get(m.rcc_delta, d.mean().item()))
            cov = fmean(x * y for x, y in zip(r, delta, strict=True)) - fmean(r) * fmean(delta)
            for i, (o, c) in enumerate(zip(answers, contexts, strict=True)):
                A = r[i] - fmean(r)
                A = A - 2 * cov if m.rcc else A if m.algo == "drgrpo" else A / (pstdev(r) + 1e-6)
                new = logp(None, c, o)
                if m.bicc_form == "weight":
                    new = logp(None, q, o) + (logp(now, c, o) - logp(now, q, o))
                d = new - logp("old", c if m.bicc_form == "conditioned" else q, o)
                if m.algo == "aspo":
                    rho = d.exp().tolist()
                    u = [(x <= 1 + hi) * min(1 / x, 3) if A > 0 else (x >= 1 - lo) * min(x, 3) for x in rho]
                    term = torch.tensor(u) * A * new
                elif m.algo == "cispo":
                    term = torch.tensor([min(x, 5) for x in d.exp().tolist()]) * A * new
                elif m.algo == "gmpo":
                    rho = (d.clamp(max=hi) if A > 0 else d.clamp(min=-lo)).mean().exp()
                    term = A * (rho if A > 0 else rho.clamp(max=cap))
                else:
                    rho = d.mean().exp() if m.algo == "gspo" else d.exp()
                    term = torch.minimum(rho * A, rho.clamp(1 - lo, 1 + hi) * A)
                    term = term.clamp(min=cap * A) if A < 0 else term
                x = logp("ref", q, o) - logp(None, q, o) if m.kl_coef else torch.zeros(len(o))
                term = (term - m.kl_coef * (x.exp() - x - 1)).sum()
                if m.algo in ("dapo", "aspo", "cispo"):
                    total -= term / self.tokens
                else:
                    total -= term / (16 * (NEW if m.algo == "drgrpo" else len(o)))
        parameters = [p for _, p in sorted(self.theirs[now].named_parameters())]
        return total.item(), torch.cat([g.flatten() for g in torch.autograd.grad(total, parameters)])

    def check(self, **changes):
        m = method(**changes)
        for now in ("old", "new"):  # the first update of a rollout, and a later one
            groups = self.records(m)
            (loss, gradient), (expected_loss, expected) = self.fast(m, now, groups), self.naive(m, now)
            assert loss == pytest.approx(expected_loss, abs=1e-5)
            assert relative_error(gradient, expected) < 1e-4
        logged = self.logged(m, groups, now)
        assert logged["clip/right"] + logged["clip/wrong"] > 0 or m.algo == "cispo"


@pytest.fixture(scope="module")
def world(tiny):
    return World(tiny)


@pytest.mark.parametrize("use_rcc", [False, True])
@pytest.mark.parametrize("use_bicc", [False, True])
@pytest.mark.parametrize("algo", EPS)
def test_loss_and_gradient_equal_the_naive_loop(world, algo, use_bicc, use_rcc):
    world.check(algo=algo, bicc=use_bicc, rcc=use_rcc)


@pytest.mark.parametrize(
    "changes",
    [
        *(dict(algo=algo, bicc=on, kl_coef=0.3) for algo in ("grpo", "dapo", "gspo") for on in (False, True)),
        *(dict(rcc_delta=kind) for kind in ("sum", "conditioned", "zero")),
        dict(unrelated_context=True),
        *(dict(bicc_form=form, kl_coef=beta) for form in ("conditioned", "weight") for beta in (0.0, 0.3)),
    ],
    ids=str,
)
def test_the_options_equal_the_naive_loop(world, changes):
    world.check(**changes)


@pytest.mark.parametrize("algo", EPS)
def test_the_gradient_is_the_same_for_any_micro_batch_size(world, algo):
    assert len({len(answer) for g in world.groups for answer in g.answers}) > 3
    whole, *split = (world.fast(method(algo=algo, micro_batch_tokens=n), "old")[1] for n in (9999, 120, 1))
    assert all(relative_error(gradient, whole) < 1e-5 for gradient in split)


def test_no_graph_outlives_its_pass(world):
    m, outputs = method(micro_batch_tokens=120, kl_coef=0.1), []
    groups = world.records(m)

    class Marker:
        pass

    def watched(model, inputs, logp):
        assert not any(marker() for marker in outputs)
        logp.grad_fn.metadata["marker"] = Marker()
        outputs.append(weakref.ref(logp.grad_fn.metadata["marker"]))

    with world.ours["old"].register_forward_hook(watched):
        world.backward(m, groups)
    assert len(outputs) > 2


def changed(g, **changes):
    return SimpleNamespace(**vars(g) | changes)


def with_noise(groups):
    """As a sampler whose log-probs are all off by 0.05."""
    return [changed(g, logps=[x + 0.05 for x in g.logps]) for g in groups]


def test_noise_in_the_sampler_is_logged_and_trips_no_clip(world):
    m = method(algo="gspo", bicc=False, rcc=False)
    groups = world.records(m, with_noise(world.groups))
    assert not any(answer.pinned for answer in update.flatten(groups))
    world.backward(m, groups)
    logged = world.logged(m, groups)
    assert logged["clip/right"] == logged["clip/wrong"] == 0 and logged["sampler_gap"] == pytest.approx(0.05, abs=1e-4)


@pytest.mark.parametrize("minibatches, rounds", [(2, 1), (1, 2)])
@pytest.mark.parametrize("use_bicc", [False, True])
def test_a_group_that_gains_its_advantage_late_takes_the_trainers_old_policy(world, minibatches, rounds, use_bicc):
    m = method(bicc=use_bicc, rcc_against="old", rcc_cov="step", updates_per_rollout=rounds)
    groups = world.records(m, with_noise([world.groups[i] for i in (3, 2, 0, 1)]))
    parts = [groups] if minibatches == 1 else [groups[:2], groups[2:]]
    assert not any(answer.advantage for answer in groups[3])
    update.pin_old_policy(parts, m, world.ours["old"])
    world.backward(m, parts[0])
    update.set_advantages(parts[-1], m, world.ours["new"], Ranks(), moved=True)
    world.backward(m, parts[-1], "new")
    for answer in groups[3]:
        expected = oracle_logp(world.theirs["old"], answer.prompt, answer.tokens, T)
        assert answer.advantage and torch.allclose(update.ratio(answer, answer.logp)[1], expected, atol=1e-4)


def test_a_reward_at_its_groups_mean_gains_its_advantage_in_a_later_update(world):
    m = method(bicc_form="conditioned", rcc_against="old", updates_per_rollout=2)
    (group,) = groups = world.records(m, [changed(world.groups[0], rewards=[1, 0.5, 0, 0.5])])
    assert group[1].advantage == 0
    update.pin_old_policy([groups], m, world.ours["old"])
    world.backward(m, groups)
    update.set_advantages(groups, m, world.ours["new"], Ranks(), moved=True)
    world.backward(m, groups, "new")
    new, old = (oracle_logp(world.theirs[x], group[1].conditioned_prompt, group[1].tokens, T) for x in ("new", "old"))
    assert group[1].advantage and torch.allclose(group[1].log_ratio, new - old, atol=1e-4)


@pytest.mark.parametrize("changes", [dict(rcc=False), dict(rcc_cov="step"), dict(algo="dapo")], ids=str)
def test_a_large_constant_in_the_rewards_changes_no_gradient(world, changes):
    m = method(bicc=False, **changes)
    large = [changed(g, rewards=[1.7e9 + r for r in g.rewards]) for g in world.groups]
    assert relative_error(world.fast(m, "old", world.records(m, large))[1], world.fast(m, "old")[1]) < 1e-5


def test_without_bicc_one_update_gives_grpo_gspo_and_gmpo_one_gradient(world):
    grpo, *others = (world.fast(method(algo=algo, bicc=False), "old")[1] for algo in ("grpo", "gspo", "gmpo"))
    assert all(relative_error(other, grpo) < 1e-5 for other in others)


def test_without_rcc_a_conditioned_delta_costs_no_pass(world):
    passes = []
    with world.ours["old"].register_forward_hook(lambda *call: passes.append(call)):
        world.records(method(rcc=False, rcc_delta="conditioned"))
    assert not passes


def test_the_papers_ratio_needs_no_pass_for_a_later_minibatch(world):
    m = method()
    groups, passes = world.records(m), []
    with world.ours["old"].register_forward_hook(lambda *call: passes.append(call)):
        update.pin_old_policy([groups[:1], groups[2:3]], m, world.ours["old"])
    assert all(answer.context_tokens for answer in groups[2]) and not passes


def test_an_answer_at_its_groups_mean_is_logged_alike_whichever_way_it_is_rounded(world):
    m, logged = method(rcc_delta="zero", kl_coef=0.1), []
    for rounding in (1e-8, -1e-8):
        groups = world.records(m, [changed(world.groups[0], rewards=[1, 0.6, 0.1, 0.7])])
        groups[0][1].advantage = rounding
        groups[0][1].token_advantages.fill_(rounding)
        world.backward(m, groups)
        logged.append(world.logged(m, groups))
    assert logged[0]["clip/right"] == logged[1]["clip/right"]
    assert logged[0]["rcc/flipped"] == logged[1]["rcc/flipped"] == 0


@pytest.mark.parametrize("use_bicc", [False, True])
def test_in_half_precision_a_summed_delta_holds_none_of_the_samplers_rounding(world, use_bicc):
    m, model = method(rcc_delta="sum", bicc=use_bicc), load_model(world.folder, CPU, dtype="bfloat16")
    groups = update.prepare([graded(**vars(g)) for g in world.groups], m, world.chat, model, model)
    update.set_advantages(groups, m, model, Ranks())
    assert [answer.delta for answer in update.flatten(groups)] == [0] * 5 + [None] * 3 + [0] * 8


@pytest.mark.parametrize("changes", [dict(rcc=False), dict(kl_coef=0.1), dict(rcc_cov="step", algo="dapo")], ids=str)
def test_an_answer_without_a_reward_takes_no_part(world, changes):
    """The gradient and the logs are those of groups in which it was never sampled."""
    m, gaps = method(**changes), [{1}, {0, 1, 2, 3}, {0, 3}, set()]
    missing, never = [], []
    for g, gap in zip(world.groups, gaps, strict=True):
        missing.append(changed(g, rewards=[None if i in gap else r for i, r in enumerate(g.rewards)]))
        kept = {name: [x for i, x in enumerate(getattr(g, name)) if i not in gap] for name in COLUMNS}
        never += [changed(g, **kept)] if kept["answers"] else []
    theirs, ours = world.records(m, never), world.records(m, missing)
    assert relative_error(world.fast(m, "old", ours)[1], world.fast(m, "old", theirs)[1]) < 1e-6
    assert world.logged(m, ours) == pytest.approx(world.logged(m, theirs))
    answers = next(StepReport(m).samples(1, world.graded, world.chat))["answers"]
    assert [answer["advantage"] is None for answer in answers] == [False, True, False, False]


@pytest.mark.parametrize("algo", ["grpo", "dapo", "gspo", "gmpo"])
def test_each_token_has_its_own_advantage_weight_and_mask(world, algo):
    m, (lo, hi), theirs = method(algo=algo, bicc=False, rcc=False), EPS[algo], world.theirs["new"]
    groups, total = world.records(m), 0
    answers = update.flatten(groups)
    torch.manual_seed(0)
    for answer in answers:
        answer.token_advantages, answer.weights = torch.randn(len(answer.tokens)), torch.rand(len(answer.tokens))
        answer.mask = torch.rand(len(answer.tokens)) < 0.6
    answers[0].mask[:] = False
    kept = [answer for answer in answers if answer.mask.any()]
    for answer in kept:
        new, old = (oracle_logp(world.theirs[name], answer.prompt, answer.tokens, T) for name in ("new", "old"))
        d, A, weights = (x[answer.mask] for x in (new - old.detach(), answer.token_advantages, answer.weights))
        if algo == "gmpo":
            d = A.sign() * torch.minimum(A.sign() * d, A.sign() * d.clamp(-lo, hi))
        rho = d.exp() if algo in ("grpo", "dapo") else d.mean().exp().detach() * d.exp() / d.exp().detach()
        terms = rho * A if algo == "gmpo" else torch.minimum(rho * A, rho.clamp(1 - lo, 1 + hi) * A)
        normaliser = sum(other.mask.sum() for other in kept) if algo == "dapo" else len(kept) * len(d)
        total -= (weights * terms).sum() / normaliser
    expected = torch.autograd.grad(total, [p for _, p in sorted(theirs.named_parameters())])
    assert relative_error(world.fast(m, "new", groups)[1], torch.cat([g.flatten() for g in expected])) < 1e-4


def test_an_objectives_entry_sets_its_clip_range(monkeypatch):
    monkeypatch.setitem(bicc.OBJECTIVES, "grpo", bicc.Objective(clip=(0.05, 0.05)))
    assert update.clip_range(method()) == (0.05, 0.05) and update.clip_range(method(clip_high=0.3)) == (0.05, 0.3)


class HostReads(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("item", "tolist", "cpu", "__bool__", "__float__", "__int__")
        return function(*args, **kwargs or {})


def test_the_host_reads_a_few_values_a_group_and_none_an_answer(world):
    counts = []
    for copies in (1, 3):
        larger = [changed(g, **{name: getattr(g, name) * copies for name in COLUMNS}) for g in world.groups]
        m = method(micro_batch_tokens=10**5, kl_coef=0.1)
        with HostReads() as reads:
            groups = world.records(m, larger)
            world.backward(m, groups)
            world.logged(m, groups)
        counts.append(reads.count)
    assert 0 < counts[0] == counts[1]


def test_logged_log_w_covariance_and_kl(world):
    m, old = method(), world.theirs["old"]
    groups = world.records(m)
    world.backward(m, groups)
    logged, log_w, covariances = world.logged(m, groups), {"right": [], "wrong": []}, []
    sample = groups[0] + groups[1][:1] * 4 + groups[2] + groups[3]  # the second group's rewards are equal
    texts = [(answer.prompt, answer.tokens, T) for answer in sample]
    x = torch.cat([oracle_logp(world.theirs["ref"], *text) - oracle_logp(old, *text) for text in texts])
    assert logged["kl"] == pytest.approx((x.exp() - x - 1).mean().item(), rel=1e-3)
    for g in (world.groups[0], world.groups[2]):
        delta = []
        for i, o in enumerate(g.answers):
            plain = oracle_logp(old, g.prompt.ids, o, T)
            log_w["right" if g.rewards[i] >= 0.5 else "wrong"] += (
                oracle_logp(old, world.context(g, i), o, T) - plain
            ).tolist()
            delta.append((plain - oracle_logp(world.theirs["ref"], g.prompt.ids, o, T)).mean().item())
        covariances.append(torch.tensor([g.rewards, delta]).cov(correction=0)[0, 1].item())
    assert [logged[f"log_w/{side}"] for side in log_w] == pytest.approx([fmean(x) for x in log_w.values()], abs=1e-4)
    assert logged["rcc/cov"] == pytest.approx(fmean(covariances), abs=1e-5)


def test_a_final_eos_that_is_also_the_pad_token_gets_gradient(world):
    g = world.groups[0]
    ended = changed(g, answers=[[END], [5]], logps=[torch.zeros(1)] * 2, rewards=[1, 0])
    m = method(bicc=False, rcc=False)
    world.backward(m, world.records(m, [ended]))
    assert world.ours["old"].head.weight.grad.norm(dim=1)[END] > 0.1


def test_contexts_are_cut_to_the_window_and_one_sided_groups_get_none(world):
    model = load_model(world.folder, CPU)
    window = len(world.groups[0].prompt.ids) + NEW + 50
    model.config = replace(model.config, window=window)
    m = method(context_share=0.4, rcc=False)
    groups = world.records(m, model=model)
    assert max(len(answer.conditioned_prompt) for answer in update.flatten(groups)) + NEW == window
    assert all(answer.conditioned_prompt == answer.prompt for answer in groups[1] + groups[3])
    assert [one.answer for one in update.plan_passes(groups, m)] == groups[0] + groups[2] + groups[3]


def test_gradient_variance_equals_that_of_naive_per_group_gradients_and_leaves_out_penalties(world, monkeypatch):
    m = method()
    monkeypatch.setattr(update, "penalties", lambda settings: [lambda answer, logp, settings: logp])
    measured = baseline_variances(world.ours["old"], world.records(m), m, (16, world.tokens), Ranks())
    for name, delta in (("rcc", "mean"), ("mean", "zero")):
        gradients = 4 * torch.stack([world.naive(method(rcc_delta=delta), "old", only=b)[1] for b in range(4)])
        variance = gradients.var(0).sum().item()
        assert measured[f"variance/{name}"] == pytest.approx(variance, rel=1e-3)
        assert measured[f"variance/{name}_relative"] == pytest.approx(
            variance / gradients.mean(0).square().sum().item(), rel=1e-3
        )
