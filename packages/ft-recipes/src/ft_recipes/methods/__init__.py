"""The recipes that need more than cross-entropy: distillation, quantisation-aware training and DPO."""
