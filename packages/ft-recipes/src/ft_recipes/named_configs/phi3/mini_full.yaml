# All weights of a model. For full-single or full-distributed; add dataset.path.
model: microsoft/Phi-3-mini-4k-instruct
lora: null
