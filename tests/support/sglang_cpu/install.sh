#!/bin/bash
# usage: install.sh VENV
# An environment (about 2.5 GB) in which the real sglang.Engine runs without a GPU. The shims beside this file touch
# SGLang's private names, so its version is pinned. run.sh puts the checkout's imgx on the path.
set -euo pipefail
venv=${1:?usage: install.sh VENV}
python3 -m venv "$venv"
install() { "$venv/bin/pip" install --quiet "$@"; }
install torch==2.13.0
# What SGLang imports on a CPU, and then what imgx adds to that.
install transformers==5.19.0 tokenizers==0.23.2 xgrammar==0.2.9 apache-tvm-ffi==0.1.11 compressed-tensors==0.18.0 \
  openai==2.8.0 openai-harmony==0.0.4 sentencepiece==0.2.1 soundfile==0.13.1 'meteorjson>=3.13,<4' 'pillow<13' \
  'llguidance<2' aiohttp blake3 dill distro einops fastapi gguf interegular IPython jsonschema msgspec ninja \
  nvidia-ml-py partial_json_parser prometheus-client psutil pybase64 python-dateutil python-multipart pyzmq requests \
  scipy setproctitle tiktoken uvicorn uvloop xxhash zstandard \
  click filelock jsonschema-rs tqdm
install --no-deps sglang==1.0.1 torchvision==0.28.0
