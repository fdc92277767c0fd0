# All weights of a vision model. For full-single or full-distributed; add dataset.path.
model: HuggingFaceTB/SmolVLM-256M-Instruct
lora: null
