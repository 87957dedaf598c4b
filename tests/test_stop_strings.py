"""--stop ends an answer, and changes none of its draws."""

import pytest
import torch
from tiny import CPU, flags, log

import train
from engine.chat import Chat, Problem
from pretrained import load_model
from rollout import Sampling, sample


@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_stop_strings_cut_the_same_draws(tiny, fixed_shapes):
    chat, model = Chat(tiny, stop=r"a||b||\n||E"), load_model(tiny, CPU)
    prompt = chat.prompt(Problem("q", ""))
    whole, cut = (
        sample(model, [prompt.ids], [(0,)], 24, Sampling(70, {200}, fixed_shapes=fixed_shapes, stop_at=stop_at))[0]
        for stop_at in (None, chat.stop_at)
    )
    for long, short in zip(whole, cut, strict=True):
        end = next((n + 1 for n, token in enumerate(long.tokens) if {*chat.decode([token])} & {*"ab\nE"}), None)
        assert short.tokens == long.tokens[:end] and short.truncated == (long.truncated and not end)
        assert torch.allclose(short.sampler_logp, long.sampler_logp[:end], atol=1e-4)
    assert [answer.tokens for answer in cut] != [answer.tokens for answer in whole]
    chat = Chat(tiny, stop=r"\n\nQ:||\nuser")
    ids = chat.encode("x" * 99 + "\n\nQ: next")
    assert chat.stop_at(ids) == 103 and chat.response(prompt, ids) == "x" * 99 and chat.stops[1] == "\nuser"


def test_the_system_prompt_and_stop_reach_a_run(tiny, tmp_path):
    train.main(flags(tiny, tmp_path, system_prompt="Be brief.", stop="||".join("abcdefghijklmnopqrstuvwxyz")))
    groups = log(tmp_path, "samples")
    assert all(g["prompt"].startswith("<|start|>system\nBe brief.<|end|>") for g in groups)
    assert not any(
        "a" <= char <= "z"
        for g in groups
        for a in g["answers"]
        for char in a["text"].replace("<think>", "").replace("<|start|>", "").replace("<|bos|>", "")
    )
