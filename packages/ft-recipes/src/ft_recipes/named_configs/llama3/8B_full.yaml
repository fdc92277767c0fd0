# All weights of a gated model. For full-distributed; add dataset.path.
model: meta-llama/Meta-Llama-3-8B-Instruct
lora: null
