# All weights of a model. For full-single or full-distributed; add dataset.path.
model: Qwen/Qwen3-1.7B
lora: null
