"""One optimizer step, with every memory technique."""
