# All weights of a model. For full-single or full-distributed; add dataset.path.
model: microsoft/Phi-4-mini-instruct
lora: null
