"""The GPUs that PyTorch sees, found without importing it in this process."""

import json
import subprocess
import sys
from importlib.metadata import version

from imgx.errors import UsageError

_PROBE = (
    "import torch; print([torch.cuda.get_device_properties(i).total_memory for i in range(torch.cuda.device_count())])"
)


def gpu_memory() -> list[int]:
    """The bytes of each visible GPU."""
    if version("torch").endswith("+cpu"):
        return []
    probe = subprocess.run(
        [sys.executable, "-P", "-c", _PROBE], capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    if probe.returncode:
        cause = "".join(probe.stderr.strip().splitlines()[-1:])
        raise UsageError(f"CUDA does not start ({cause}). To run without it, set CUDA_VISIBLE_DEVICES to nothing")
    return json.loads(probe.stdout.splitlines()[-1])
