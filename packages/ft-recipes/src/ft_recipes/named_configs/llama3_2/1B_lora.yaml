# LoRA on a gated 1B model. For lora-single or lora-distributed; add dataset.path.
model: meta-llama/Llama-3.2-1B-Instruct
lora: {rank: 16, alpha: 32}
