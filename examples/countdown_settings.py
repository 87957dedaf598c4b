"""The preset of examples/countdown.py, for SmolLM2-135M-Instruct on a CPU."""

data = "countdown.jsonl"
instruction = ""
reward = "examples/countdown.py:correct,examples/countdown.py:tidy*0.2"
scored_by = "correct"
out_dir = "out/countdown"
validation = 40
max_new_tokens = 14
prompts_per_step = 8
max_steps = 15
lr = 2e-6
warmup_steps = 2
eval_every = 5
eval_samples = 2
