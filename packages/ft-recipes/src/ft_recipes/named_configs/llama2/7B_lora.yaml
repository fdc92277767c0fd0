# LoRA on a gated model. For lora-single or lora-distributed; add dataset.path.
model: meta-llama/Llama-2-7b-chat-hf
lora: {}
