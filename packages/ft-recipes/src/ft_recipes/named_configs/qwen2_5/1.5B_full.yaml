# All weights of a model. For full-single or full-distributed; add dataset.path.
model: Qwen/Qwen2.5-1.5B-Instruct
lora: null
