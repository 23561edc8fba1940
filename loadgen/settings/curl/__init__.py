"""A pasted curl line, into the settings that it stands for. Nothing in it is run."""
