"""Linear layers whose weights are laid out once for oneDNN, as `torch.compile` would do on a CPU.

torch's default rearranges the weights at every call, and in float32 uses MKL, which is slow on AMD processors.
"""

import torch
from torch import Tensor, nn

_TYPICAL_ROWS = 32


class PrepackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), _TYPICAL_ROWS)
        self.bias = linear.bias

    def forward(self, rows: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(rows, self.packed, self.bias, "none", [], "")


def prepack(module: nn.Module) -> None:
    """Replace the plain linear layers, if this torch has the operators."""
    if not (torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx2")):
        return
    for parent in list(module.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear:
                setattr(parent, name, PrepackedLinear(child))
