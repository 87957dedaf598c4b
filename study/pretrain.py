"""Make the ablations' model: a very small Llama that gets about half of the chains of sums right.

    python -m study.pretrain out/small

Its text has slips, which reinforcement learning can remove. Much of it opens with other attempts in BiCC's wording,
so the model learns to read a context, and to copy from one, as a real model does.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from tqdm import trange
from transformers import PreTrainedTokenizerFast

import bicc
from engine.chat import Chat, Problem
from harness.files import atomic
from model import Decoder
from pretrained.decoder import parse_config
from pretrained.loading import export_model
from study.tasks import TERMS, chain_question, chain_solution, chains, random_chain

STEPS = 2000
_BATCH = 16
_LR = 2e-3
_WARMUP_STEPS = 30
_DECAY_PARTS = 5  # the learning rate falls to 0 over the last fifth of the steps
_SLIP = 0.1  # a line's chance to be off by one, which makes about half of the answers wrong
_WITH_CONTEXT = 0.6  # the share of documents that open with other attempts
_REPEAT = 0.7  # an attempt's chance to have the answer's own slips: without that, the model ignores its context
_ATTEMPTS = (1, 1, 2, 3, 4, 7)  # a context's number of attempts is one of these
_BUDGETS = (14, 84)  # the least and the most tokens that they may take
_ROOM = 400  # for the whole context
_TEMPLATE = "<user> {{ messages[-1].content }} <assistant>"
_SHAPE = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4}


def _write_blank(folder: Path) -> None:
    """A config, and a tokenizer with one token for each word, number and line break."""
    special = ["<end>", "<user>", "<assistant>", "<unknown>"]
    text = f"then add , total ? + = so {bicc.OPENING} {bicc.SEPARATOR}"
    words = dict.fromkeys([*special, "\n", *text.split(), *map(str, range(11 * TERMS + 1))])
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unknown>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"\S+|\n"), "removed", invert=True)
    core.add_special_tokens(special)
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=_TEMPLATE).save_pretrained(folder)
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": len(words), **_SHAPE}
    config |= {"max_position_embeddings": 512, "rms_norm_eps": 1e-5, "bos_token_id": None, "eos_token_id": 0}
    config["tie_word_embeddings"] = True
    (folder / "config.json").write_text(json.dumps(config))


def _document(terms: list[int], chat: Chat, rng: random.Random) -> list[int]:
    """A question and an answer, often after other attempts, which are truncated as BiCC truncates them."""

    def attempt() -> list[int]:
        added = []
        for term in terms:
            slip = rng.choice((-1, 1))
            added.append(term + slip if rng.random() < _SLIP else term)
        return chat.encode(chain_solution(terms, added))

    prompt = chat.prompt(Problem(chain_question(terms), ""))
    answer = attempt()
    context: list[int] = []
    if rng.random() < _WITH_CONTEXT:
        attempts = [answer if rng.random() < _REPEAT else attempt() for _ in range(rng.choice(_ATTEMPTS))]
        context, _ = bicc.pack_context(attempts, rng.randint(*_BUDGETS), _ROOM, chat.encode)
    at = prompt.question_start
    return prompt.ids[:at] + context + prompt.ids[at:] + answer + chat.encode("<end>")


def _chains_outside_the_task(rng: random.Random) -> Iterator[list[int]]:
    in_task: set[tuple[int, ...]] = set()
    for split in chains().values():
        in_task.update(map(tuple, split))
    while True:
        terms = random_chain(rng)
        if tuple(terms) not in in_task:
            yield terms


def pretrain(target: Path, steps: int = STEPS) -> None:
    rng = random.Random(1)
    fresh = _chains_outside_the_task(rng)
    with tempfile.TemporaryDirectory() as blank, ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # the same weights on any number of cores
        _write_blank(Path(blank))
        torch.manual_seed(0)
        chat = Chat(Path(blank))
        model = Decoder(parse_config(json.loads(Path(blank, "config.json").read_bytes()), 0))
        for parameter in model.parameters():
            if parameter.dim() == 2:
                torch.nn.init.normal_(parameter, std=0.05)
        optimizer = torch.optim.AdamW(model.parameters(), _LR, betas=(0.9, 0.98), fused=True)
        bar = trange(steps, desc="pretrain", unit="step")
        for step in bar:
            warmup = (step + 1) / _WARMUP_STEPS
            decay = _DECAY_PARTS * (1 - step / steps)
            optimizer.param_groups[0]["lr"] = _LR * min(warmup, 1, decay)
            documents = [_document(next(fresh), chat, rng) for _ in range(_BATCH)]
            logp = model([ids[:1] for ids in documents], [ids[1:] for ids in documents])
            loss = -logp.sum() / sum(len(ids) - 1 for ids in documents)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        with atomic(target) as partial:
            export_model(model, Path(blank), partial)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the model goes; it must not exist yet")
    parser.add_argument("--steps", type=int, default=STEPS)
    args = parser.parse_args()
    if args.folder.exists():
        parser.error(f"{args.folder} exists already")
    args.folder.parent.mkdir(parents=True, exist_ok=True)
    pretrain(args.folder, args.steps)
