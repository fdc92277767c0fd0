# All weights of a gated model. For full-distributed; add dataset.path.
model: meta-llama/Llama-3.1-70B-Instruct
optimizer: {lr: 1e-5}
lora: null
