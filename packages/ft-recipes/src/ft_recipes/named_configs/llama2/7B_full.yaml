# All weights of a gated model. For full-distributed; add dataset.path.
model: meta-llama/Llama-2-7b-chat-hf
lora: null
