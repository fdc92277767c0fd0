# QLoRA on a vision model. For lora-single or lora-distributed; add dataset.path.
model: HuggingFaceTB/SmolVLM-256M-Instruct
optimizer: {lr: 1e-3}
lora: {quantize_base: nf4}
