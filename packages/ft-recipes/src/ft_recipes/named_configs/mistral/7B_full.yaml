# All weights of a model. For full-distributed; add dataset.path.
model: mistralai/Mistral-7B-Instruct-v0.3
lora: null
