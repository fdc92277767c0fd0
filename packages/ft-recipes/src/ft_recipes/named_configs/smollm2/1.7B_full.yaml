# All weights of a model. For full-single or full-distributed; add dataset.path.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
lora: null
