# LoRA on a model. For lora-single or lora-distributed; add dataset.path.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
lora: {}
