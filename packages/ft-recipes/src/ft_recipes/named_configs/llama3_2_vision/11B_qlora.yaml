# QLoRA on a gated vision model. For lora-single or lora-distributed; add dataset.path.
model: meta-llama/Llama-3.2-11B-Vision-Instruct
lora: {quantize_base: nf4}
