# All weights of a gated vision model. For full-distributed; add dataset.path.
model: meta-llama/Llama-3.2-11B-Vision-Instruct
lora: null
