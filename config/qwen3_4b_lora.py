"""Qwen3-4B-Instruct-2507 with LoRA on DAPO's problems, sized for one GPU of 24 GB."""

model = "Qwen/Qwen3-4B-Instruct-2507"
data = "dapo"
eval_data = "math500"
out_dir = "out/qwen3_4b_lora"
lora_rank = 16
lr = 1e-5  # ten times that of config/qwen3_4b.py
prompts_per_step = 8
max_prompt_tokens = 1024
max_new_tokens = 3072
max_steps = 500
eval_every = 100
eval_samples = 1
save_every = 10
cache_gb = 10.5
micro_batch_tokens = 8192
activation_checkpointing = True
