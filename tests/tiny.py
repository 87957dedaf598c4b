"""Tiny random models made by transformers, and ways to run the scripts on them."""

import json
import subprocess
import sys
import zlib
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, START, END, THINK = 256, 257, 258, 259  # after the 256 bytes; the head has 272 rows
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZES = dict(
    vocab_size=272,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=8192,
    rms_norm_eps=1e-5,
    bos_token_id=BOS,
    eos_token_id=END,
    pad_token_id=END,
)
STORED = ROOT / "tests/stored"
# The flags of the fixture `finished`.
BEST = dict(validation=12, eval_every=1, eval_data="", max_steps=5, save_every=1, keep_checkpoints=9, lr=0.01)


def write_tokenizer(folder, template=TEMPLATE, adds_bos=False):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|bos|>", "<|start|>", "<|end|>"])
    core.add_tokens(["<think>"])
    if adds_bos:
        core.post_processor = processors.TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", BOS)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|bos|>", eos_token="<|end|>", pad_token="<|end|>", chat_template=template
    )
    tokenizer.save_pretrained(folder)


def write_model(folder, model_type="llama", seed=0, spelling=4, shard="1GB", stops=20, **fields):
    """`fields` are in transformers 4's spelling. `stops` extra stop ids make the answers' lengths differ."""
    raw = {"architectures": [f"{model_type.capitalize()}ForCausalLM"], "model_type": model_type}
    raw |= {"tie_word_embeddings": False, **SIZES, **fields}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(raw))
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    with torch.no_grad():  # biases and norm weights start at 0 and 1, which would hide their misuse
        for name, p in model.named_parameters():
            p.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model.save_pretrained(folder, max_shard_size=shard)
    if spelling == 4:
        (folder / "config.json").write_text(json.dumps(raw))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, *range(200, 200 + stops)]}))
    write_tokenizer(folder)
    return folder


def oracle(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def oracle_logp(model, prefix, answer, temperature=1.0):
    logits = model(torch.tensor([prefix + answer])).logits[0, len(prefix) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(answer)), answer]


def our_logits(model, ids):
    from engine.tree import Tree

    tree = Tree([ids], CPU)
    return model.logits(model.hidden(tree.tokens, tree.positions, partial(tree.attend, attention=model.attention)))


def flags(model, out_dir, **changes):
    settings = dict(
        model=model,
        out_dir=out_dir,
        reward=f"{ROOT}/tests/rewards.py:coin",
        max_steps=2,
        max_new_tokens=12,
        prompts_per_step=4,
        group_size=4,
        lr=1e-3,
        warmup_steps=0,
        eval_every=0,
        eval_limit=5,
    )
    return [f"--{name}={value}" for name, value in (settings | changes).items()]


def train_in_project(**changes):
    """Train the model of the fixture `project`, whose answers the verifier can grade. Returns the run's config."""
    import train

    argv = project_flags(**changes)
    train.main(argv)
    return config_of(changes.get("out_dir", "out"))


def project_flags(**changes):
    small = dict(data="plain.jsonl", reward="", max_steps=1, max_new_tokens=6, sample_groups=4)
    return flags(**dict(model="model", out_dir="out") | small | changes)


def evaluated(*argv):
    """The scores that eval.py writes, as e.json in the working folder."""
    import eval as evaluation

    evaluation.main([*argv, "--out=e.json"])
    return json.loads(Path("e.json").read_text())


def settings(**changes):
    """train.py's settings, as update.py gets them."""
    import configurator
    import train

    return configurator.Settings(**configurator.defaults(vars(train)) | {"extra_loss": None} | changes)


def graded(prompt, answers, logps, rewards):
    """A group as the sampler and the grader leave it. A reward of None is one that no function gave."""
    from rollout import Answer, Group

    group = Group(prompt, [])
    for tokens, logp, reward in zip(answers, logps, rewards, strict=True):
        answer = Answer(prompt.ids, rewarded=reward is not None, reward=reward or 0.0, right=(reward or 0) >= 0.5)
        answer.add(tokens, logp.detach(), torch.zeros(len(tokens)))
        group.answers.append(answer)
    return group


def grader_for(reward, **changes):
    from harness.grading import load_grader

    return load_grader(settings(reward=reward, **changes))


def launcher(ranks):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc_per_node={ranks}"]
    return [sys.executable, *(torchrun if ranks > 1 else [])]


def run(*args, ranks=1, check=True, **options):
    command = [*launcher(ranks), *map(str, args)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def log(out_dir, name="metrics"):
    rows = map(json.loads, (Path(out_dir) / f"{name}.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if not key.startswith("time/")} for row in rows]


def config_of(out_dir):
    return json.loads((Path(out_dir) / "config.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def figures(out_dir):
    """The metrics that are numbers."""
    return [{key: value for key, value in row.items() if not isinstance(value, str)} for row in log(out_dir)]


def weights(out_dir):
    return zlib.crc32((Path(out_dir) / "model/model.safetensors").read_bytes())


def saved(out_dir, kind):
    """One kind of tensor from the newest checkpoint, as one vector. After one step, exp_avg is 0.1 of the gradient."""
    folder = max((Path(out_dir) / "checkpoints").glob("step-*"))
    tensors = {key: value for shard in folder.glob("*.safetensors") for key, value in load_file(shard).items()}
    return torch.cat([tensors[key].flatten() for key in sorted(tensors) if key.endswith("/" + kind)])


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()
