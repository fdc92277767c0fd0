# QLoRA on a model. For lora-single or lora-distributed; add dataset.path.
model: mistralai/Mistral-7B-Instruct-v0.3
lora: {quantize_base: nf4}
