"""BiCC and RCC inside TRL's GRPOTrainer, with nothing of ours but bicc.py and rcc.py.

    pip install . trl==1.20.0
    python examples/trl_bicc.py

It overrides private methods of TRL, so other versions may need changes. Prompts are lists of chat messages.
"""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from bicc_rcc import bicc, rcc
from bicc_rcc.reward import is_correct
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer


class BiCCTrainer(GRPOTrainer):
    context_share = 0.4
    context_place = "before_question"
    judge = 0  # the index of the reward function that says which answers are right, with 0.5 or more

    def __init__(self, model: Any, reward_funcs: Any, args: GRPOConfig, **kwargs: Any) -> None:
        # RCC needs π_ref, which TRL loads and scores only if beta is not 0. The loss gets the real value.
        self.kl_coef = args.beta
        args.beta = args.beta or 1.0
        super().__init__(model, reward_funcs, args, **kwargs)
        args.beta = self.kl_coef
        if args.generation_batch_size % (self.num_generations * self.accelerator.num_processes):
            raise ValueError("each process must sample whole groups; raise generation_batch_size")

    def _calculate_rewards(self, inputs: list[Any], *args: Any) -> Tensor:
        """TRL gives NaN where a function returned None. Where the judge does, the first other function decides."""
        per_function = super()._calculate_rewards(inputs, *args)  # (answers of all processes, functions)
        verdicts = per_function[:, self.judge]
        for values in per_function.unbind(1):
            verdicts = verdicts.where(~verdicts.isnan(), values)
        rewards = (per_function * self.reward_weights.to(per_function.device)).nansum(1)
        rewarded = ~verdicts.isnan()

        first = self.accelerator.process_index * len(inputs)
        own = slice(first, first + len(inputs))
        self.rewards = rewards[own]
        self.right = verdicts[own] >= 0.5
        self.rewarded = rewarded[own]
        if self.model.training:  # an answer with no reward takes no part, so it leaves TRL's mean over answers too
            self.loss_scale = len(rewarded) / max(1, int(rewarded.sum()))
        return per_function

    def _prompt_ids(self, turns: list[dict[str, str]], question: str) -> list[int]:
        return self._tokenize_prompts([[*turns[:-1], turns[-1] | {"content": question}]])[0][0]

    @torch.no_grad()
    def _generate_and_score_completions(self, inputs: list[Any]) -> dict[str, Any]:
        if not self.model.training:  # evaluation never sees a context
            return super()._generate_and_score_completions(inputs)
        out = super()._generate_and_score_completions(inputs)
        G = self.num_generations
        answers = out["completion_ids"]
        mask = out["completion_mask"].bool()
        if "old_per_token_logps" not in out:  # π_old(o | q), which TRL would take from the pass with context
            rows = (torch.cat([out[f"prompt_{x}"], out[f"completion_{x}"]], 1) for x in ("ids", "mask"))
            sizes = answers.shape[1], self.args.per_device_train_batch_size
            out["old_per_token_logps"] = self._get_per_token_logps_and_entropies(self.model, *rows, *sizes)[0]

        delta = rcc.confidence(out["old_per_token_logps"], out["ref_per_token_logps"], mask)
        out["advantages"] = torch.zeros_like(delta)
        out["completion_mask"] = out["completion_mask"] * self.rewarded[:, None]

        tokenizer = self.processing_class
        encode = partial(tokenizer.encode, add_special_tokens=False)
        special = {*tokenizer.added_tokens_decoder, *self.eos_token_ids}
        words = [
            [t for t in answer[real].tolist() if t < len(tokenizer) and t not in special]
            for answer, real in zip(answers, mask, strict=True)
        ]
        limits = self.context_share, self.max_completion_length, self.model.config.max_position_embeddings
        prompts = [ids[real.bool()] for ids, real in zip(out["prompt_ids"], out["prompt_mask"], strict=True)]
        for first in range(0, len(inputs), G):
            group = [row for row in range(first, first + G) if self.rewarded[row]]
            out["advantages"][group] = rcc.corrected_advantages(self.rewards[group], delta[group])

            turns = inputs[first]["prompt"]
            question = turns[-1]["content"]
            ids = partial(self._prompt_ids, turns)
            span = bicc.question_span(question, ids)
            right = self.right[group].tolist()
            shown = [words[row] for row in group]
            conditioned = bicc.conditioned_prompts(
                ids(question), span, shown, right, encode, *limits, self.context_place
            )
            for row, (prompt, _) in zip(group, conditioned, strict=True):
                prompts[row] = answers.new_tensor(prompt)
        out["context_ids"] = pad_sequence(prompts, True, tokenizer.pad_token_id, "left")
        out["context_mask"] = pad_sequence([torch.ones_like(prompt) for prompt in prompts], True, 0, "left")
        return out

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        """TRL's own loss on the prompts with context. Its KL term must not see them, so that gets a second pass."""
        self.beta = 0.0
        context = {f"prompt_{x}": inputs.get(f"context_{x}", inputs[f"prompt_{x}"]) for x in ("ids", "mask")}
        loss = super()._compute_loss(model, inputs | context)
        if self.kl_coef:
            mode = "train" if self.model.training else "eval"
            self.beta = self.kl_coef
            logged = self._metrics[mode]
            self._metrics[mode] = defaultdict(list)
            loss = loss + super()._compute_loss(model, inputs | {"advantages": 0 * inputs["advantages"]})
            logged["kl"] += self._metrics[mode]["kl"]  # the second pass's other figures mean nothing
            self._metrics[mode] = logged
        self.beta = self.kl_coef or 1.0
        return loss * self.loss_scale if self.model.training else loss


# What makes TRL's loss equal train.py's. Its `delta` is the dual clip.
AS_OURS = {"loss_type": "grpo", "delta": 3.0, "use_bias_correction_kl": False}


def correct(prompts: list[Any], completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    return [
        float(is_correct(completion[0]["content"], gold, strict=False, question=prompt[-1]["content"]))
        for prompt, completion, gold in zip(prompts, completions, answer, strict=True)
    ]


if __name__ == "__main__":
    products = [(a, b) for a in range(2, 10) for b in range(2, 20)]
    rows = [{"prompt": [{"role": "user", "content": f"What is {a} * {b}?"}], "answer": str(a * b)} for a, b in products]
    config = GRPOConfig(
        "out/trl",
        **AS_OURS,
        learning_rate=5e-6,
        max_steps=5,
        max_completion_length=24,
        gradient_accumulation_steps=2,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
    )
    BiCCTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", correct, config, train_dataset=Dataset.from_list(rows)).train()
