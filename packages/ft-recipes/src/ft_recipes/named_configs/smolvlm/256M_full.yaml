# All weights of a vision model. For full-single or full-distributed; add dataset.path.
model: HuggingFaceTB/SmolVLM-256M-Instruct
optimizer: {lr: 1e-4}
lora: null
