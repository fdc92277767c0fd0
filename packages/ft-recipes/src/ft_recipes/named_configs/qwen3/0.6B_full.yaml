# All weights of a model. For full-single or full-distributed; add dataset.path.
model: Qwen/Qwen3-0.6B
lora: null
