"""Reading prompts and scenes, validation and canonical form. Imports no torch."""
