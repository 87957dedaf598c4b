"""examples/trl_bicc.py against our own update, on the same answers."""

import runpy
import sys
import zlib
from types import ModuleType

import pytest
import torch
from tiny import CPU, ROOT, graded, oracle_logp, relative_error, settings

import update
from engine.chat import Chat, Problem
from engine.ranks import Ranks
from pretrained import load_model
from pretrained.decoder import hub_tensors


@pytest.fixture(scope="module")
def example():
    """test_package.py imports it from the wheel. Here the checkout stands in as the package."""
    package = sys.modules["bicc_rcc"] = ModuleType("bicc_rcc")
    package.__path__ = [str(ROOT)]
    yield runpy.run_path(f"{ROOT}/examples/trl_bicc.py")
    for name in [name for name in sys.modules if name.startswith("bicc_rcc")]:
        del sys.modules[name]


def coin(completion_ids, **_):
    return [float(zlib.crc32(repr(ids).encode()) % 2) for ids in completion_ids]


def sometimes(completion_ids, **_):
    return [[0.0, 1.0, None][zlib.crc32(repr(ids).encode()) % 3] for ids in completion_ids]


def well_formed(completion_ids, **_):
    return [None if value is None else 1.0 for value in sometimes(completion_ids)]


@pytest.mark.parametrize("beta, several", [(0.0, False), (0.3, True)])
def test_its_gradient_equals_ours(example, tiny, tmp_path, beta, several):
    """With several functions, one pays every answer for its form, and some answers get no reward."""
    from datasets import Dataset
    from trl import GRPOConfig

    sizes = dict(
        num_generations=4, per_device_train_batch_size=4, gradient_accumulation_steps=3, max_completion_length=12
    )
    options = dict(use_cpu=True, bf16=False, report_to="none", save_strategy="no", max_steps=1, max_grad_norm=0)
    config = GRPOConfig(tmp_path, **example["AS_OURS"], **sizes, **options, beta=beta, temperature=0.8, learning_rate=0)
    questions = ["What is " + "1 + " * i + "2?" for i in range(3)]
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": q}]} for q in questions])
    judge = sometimes if several else coin
    trainer = example["BiCCTrainer"](str(tiny), [judge, well_formed] if several else judge, config, train_dataset=data)

    chat, ours, reference, theirs = Chat(tiny), load_model(tiny, CPU), load_model(tiny, CPU), trainer.model
    torch.manual_seed(0)
    for p in ours.parameters():  # away from the reference, so that δ and the KL term are not 0
        p.data += 0.03 * torch.randn_like(p)
    theirs.load_state_dict(dict(hub_tensors(ours, tiny)), strict=False)
    theirs.get_input_embeddings().padding_idx = None
    groups, sample, gradient = [], trainer._generate_and_score_completions, {}

    def watched(inputs):
        out = sample(inputs)
        rows = zip(out["completion_ids"], out["completion_mask"], strict=True)
        answers = [ids[mask > 0].tolist() for ids, mask in rows]
        for first in range(0, 12, 4):
            prompt, part = chat.prompt(Problem(inputs[first]["prompt"][0]["content"], "")), answers[first : first + 4]
            logp = [oracle_logp(theirs, prompt.ids, answer, 0.8).detach() for answer in part]
            groups.append(graded(prompt, part, logp, [judge([answer])[0] for answer in part]))
            for answer in groups[-1].rewarded if several else []:
                answer.reward += 1
        return out

    trainer._generate_and_score_completions = watched
    for name, p in theirs.named_parameters():
        p.register_post_accumulate_grad_hook(lambda p, name=name: gradient.update({name: p.grad.clone()}))
    trainer.train()

    same = settings(kl_coef=beta, temperature=0.8, max_new_tokens=12)
    records = update.prepare(groups, same, chat, ours, reference)
    update.set_advantages(records, same, ours, Ranks())
    update.backward(ours, records, same, update.count(records, Ranks()), moved=False)
    answers = update.flatten(records)
    assert (len(answers) < 12) == several
    assert any(answer.context_tokens for answer in answers)
    assert max(abs(answer.delta or 0) for answer in answers) > 0.01
    for name, expected in hub_tensors(ours, tiny, {name: p.grad for name, p in ours.named_parameters()}):
        assert relative_error(gradient[name], expected) < 1e-4, name
    assert ("kl" in trainer.state.log_history[-1]) == bool(beta)
