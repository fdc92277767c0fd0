# LoRA on a model that trains on a laptop CPU. For lora-single; add dataset.path.
model: HuggingFaceTB/SmolLM2-135M-Instruct
optimizer: {lr: 1e-3}
lora: {rank: 8}
