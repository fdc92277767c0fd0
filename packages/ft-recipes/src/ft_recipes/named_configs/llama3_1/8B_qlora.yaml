# QLoRA on a gated 8B model. For lora-single or lora-distributed; add dataset.path.
model: meta-llama/Llama-3.1-8B-Instruct
lora: {quantize_base: nf4}
enable_activation_checkpointing: true
