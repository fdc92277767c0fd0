# All weights of a model. For full-distributed; add dataset.path.
model: Qwen/Qwen2-7B-Instruct
optimizer: {lr: 2e-5}
lora: null
