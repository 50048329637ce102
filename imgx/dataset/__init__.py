"""Outputs on disk: seeds, resume, metadata, exports and the gallery. Nothing here imports torch."""
