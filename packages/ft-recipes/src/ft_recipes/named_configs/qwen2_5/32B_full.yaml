# All weights of a model. For full-distributed; add dataset.path.
model: Qwen/Qwen2.5-32B-Instruct
optimizer: {lr: 1e-5}
lora: null
