"""The built-in task, sized for a few minutes on a CPU. train.py applies this whenever --data is arithmetic."""

eval_data = "arithmetic"
strict = False
max_new_tokens = 24
prompts_per_step = 4
max_steps = 45
lr = 5e-6
warmup_steps = 2
eval_every = 15
eval_samples = 2
save_every = 15
