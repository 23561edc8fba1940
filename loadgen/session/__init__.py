"""The parts of one run: its folder, its signals, the executor of its trials, and its notifications."""
