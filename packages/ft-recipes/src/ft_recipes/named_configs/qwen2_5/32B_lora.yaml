# LoRA on a model. For lora-single or lora-distributed; add dataset.path.
model: Qwen/Qwen2.5-32B-Instruct
lora: {}
