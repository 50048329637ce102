"""The peer in the render benchmark: a script on the stock diffusers pipeline, as its user would write it.

python -m benchmarks.stock MODEL_FOLDER PROMPTS OUT SIDE BATCH
"""

import sys
from pathlib import Path

import torch
from diffusers import DiffusionPipeline


def main(model: str, prompts: str, out: str, side: str, batch: str) -> None:
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    variant = "fp16" if any(Path(model).glob("*/*.fp16*")) else None
    pipe = DiffusionPipeline.from_pretrained(model, dtype=dtype, variant=variant).to(device)
    pipe.set_progress_bar_config(disable=True)
    if device == "cuda" and int(side) > 2048:
        pipe.vae.enable_tiling()  # it cannot decode so large an image whole
    texts = Path(prompts).read_text().splitlines()
    Path(out).mkdir()
    for start in range(0, len(texts), int(batch)):
        for number, image in enumerate(
            pipe(texts[start : start + int(batch)], width=int(side), height=int(side)).images
        ):
            image.save(Path(out, f"{start + number}.png"))


if __name__ == "__main__":
    main(*sys.argv[1:])
