"""imgx: prompts to scenes to image datasets."""
