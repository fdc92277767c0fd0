# QLoRA on a model. For lora-single or lora-distributed; add dataset.path.
model: Qwen/Qwen2.5-3B-Instruct
lora: {quantize_base: nf4}
