# All weights of a model. For full-single or full-distributed; add dataset.path.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
optimizer: {lr: 2e-5}
lora: null
