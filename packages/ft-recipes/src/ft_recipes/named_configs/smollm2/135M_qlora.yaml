# QLoRA on a model. For lora-single or lora-distributed; add dataset.path.
model: HuggingFaceTB/SmolLM2-135M-Instruct
optimizer: {lr: 1e-3}
lora: {quantize_base: nf4}
