"""Trains the bundled demo model: `python -m scripts.demo_model OUT`."""
