# LoRA on a model. For lora-single or lora-distributed; add dataset.path.
model: microsoft/Phi-4-mini-instruct
lora: {}
