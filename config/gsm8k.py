"""GSM8K with a small model, meant for one GPU of 24 GB."""

model = "Qwen/Qwen2.5-0.5B-Instruct"
data = "gsm8k"
eval_data = "gsm8k"
out_dir = "out/gsm8k"
prompts_per_step = 16
max_prompt_tokens = 384
max_new_tokens = 512
lr = 2e-6
max_steps = 400
eval_samples = 1
micro_batch_tokens = 4096
