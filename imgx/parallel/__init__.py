"""DistriFusion, applied from outside to stock diffusers modules. Knows nothing of scenes or files."""
