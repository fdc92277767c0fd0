# All weights of a model. For full-distributed; add dataset.path.
model: Qwen/Qwen2-7B-Instruct
lora: null
