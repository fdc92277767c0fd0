# All weights of a gated model. For full-distributed; add dataset.path.
model: google/gemma-2-9b-it
lora: null
