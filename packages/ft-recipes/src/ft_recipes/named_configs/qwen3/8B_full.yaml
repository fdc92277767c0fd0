# All weights of a model. For full-distributed; add dataset.path.
model: Qwen/Qwen3-8B
lora: null
