# Teaches a small model to turn a customer's message into a triage record. Run it from the repository's root.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: {path: examples/support-train.jsonl}
dataset_val: {path: examples/support-val.jsonl}
optimizer: {lr: 2e-3}
batch_size: 4
