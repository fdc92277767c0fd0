# All weights of a model. For full-distributed; add dataset.path.
model: Qwen/Qwen3-8B
optimizer: {lr: 2e-5}
lora: null
