"""Qwen3-4B-Instruct-2507 on DAPO's problems, sized for 4 GPUs of 80 GB. config/paper.py adds the paper's method."""

model = "Qwen/Qwen3-4B-Instruct-2507"
data = "dapo"
eval_data = "math500,amc23,aime24,aime25"
out_dir = "out/qwen3_4b"
group_size = 8
prompts_per_step = 32
max_prompt_tokens = 2048
max_new_tokens = 3072
lr = 1e-6
max_steps = 500
eval_every = 100
eval_samples = 4  # enough for a curve; for a score to report, run eval.py --as_trained --samples=32
eval_temperature = 0.6
eval_top_p = 0.95
save_every = 100  # a checkpoint takes nearly 50 GB, and a run that is told to stop saves one anyway
micro_batch_tokens = 16384
activation_checkpointing = True
