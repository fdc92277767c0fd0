# All weights of a model. For full-single or full-distributed; add dataset.path.
model: Qwen/Qwen2-0.5B-Instruct
optimizer: {lr: 2e-5}
lora: null
