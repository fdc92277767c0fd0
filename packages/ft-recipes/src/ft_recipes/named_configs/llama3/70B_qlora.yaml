# QLoRA on a gated model. For lora-single or lora-distributed; add dataset.path.
model: meta-llama/Meta-Llama-3-70B-Instruct
lora: {quantize_base: nf4}
