# All weights of a model. For full-single or full-distributed; add dataset.path.
model: Qwen/Qwen2-1.5B-Instruct
lora: null
