# All weights of a gated 8B model. For full-distributed; add dataset.path.
model: meta-llama/Llama-3.1-8B-Instruct
enable_activation_checkpointing: true
lora: null
