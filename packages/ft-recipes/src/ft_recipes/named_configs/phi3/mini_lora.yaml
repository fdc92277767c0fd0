# LoRA on a model. For lora-single or lora-distributed; add dataset.path.
model: microsoft/Phi-3-mini-4k-instruct
lora: {}
