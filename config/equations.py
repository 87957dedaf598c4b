"""`make train`: one-line sums and products after two solved examples, so answers get better at a constant length."""

data = "equations"
eval_data = "equations"
out_dir = "out/equations"
strict = False
max_new_tokens = 16
prompts_per_step = 4
max_steps = 30
lr = 3e-6
warmup_steps = 2
eval_every = 15
eval_samples = 2
eval_temperature = 1.0  # with no top-p, the score is the reward that training raises
eval_top_p = 1.0
save_every = 15
