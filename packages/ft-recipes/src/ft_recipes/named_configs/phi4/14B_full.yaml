# All weights of a model. For full-distributed; add dataset.path.
model: microsoft/phi-4
optimizer: {lr: 1e-5}
lora: null
