"""The libraries that ft is compared with: a training script for each, and the comparison that runs them."""
