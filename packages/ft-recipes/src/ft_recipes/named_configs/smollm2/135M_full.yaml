# All weights of a model that trains on a laptop CPU. For full-single; add dataset.path.
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora: null
