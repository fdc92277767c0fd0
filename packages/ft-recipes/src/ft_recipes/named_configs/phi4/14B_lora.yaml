# LoRA on a model. For lora-single or lora-distributed; add dataset.path.
model: microsoft/phi-4
lora: {}
