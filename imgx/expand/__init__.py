"""From prompts to scenes: one retry-and-validate loop over small engines."""
