# LoRA on a gated model. For lora-single or lora-distributed; add dataset.path.
model: meta-llama/Llama-3.2-3B-Instruct
lora: {}
