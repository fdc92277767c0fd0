"""What `tools/gpu` runs. It must start without torch or ft, to say which libraries are missing."""
