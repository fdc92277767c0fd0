"""From a config to models on the meta device: the checks, the mechanics and the order of transforms."""
