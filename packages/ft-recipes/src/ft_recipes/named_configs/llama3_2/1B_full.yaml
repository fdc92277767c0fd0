# All weights of a gated model. For full-single or full-distributed; add dataset.path.
model: meta-llama/Llama-3.2-1B-Instruct
lora: null
