# All weights of a model. For full-distributed; add dataset.path.
model: mistralai/Mistral-7B-Instruct-v0.3
optimizer: {lr: 2e-5}
lora: null
