# All weights of a model. For full-distributed; add dataset.path.
model: Qwen/Qwen3-32B
optimizer: {lr: 1e-5}
lora: null
