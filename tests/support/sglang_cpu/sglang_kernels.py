"""Stand-ins for the compiled parts that SGLang imports on a CPU."""

import types
from importlib.machinery import ModuleSpec

LIBRARIES = []  # an operator lasts as long as its library


def spans(requests, starts, ends):
    at = 0
    for request, start, end in zip(requests.tolist(), starts.tolist(), ends.tolist(), strict=True):
        yield (request, slice(start, end)), slice(at, at + end - start)
        at += end - start


class Kernels(types.ModuleType):
    """sgl_kernel. Every name imports, and all but the two that speculation needs raise when called."""

    def assign_req_to_token_pool_cpu(self, requests, table, starts, ends, flat, width):
        for cell, span in spans(requests, starts, ends):
            table[cell] = flat[span]

    def assign_extend_cache_locs_cpu(self, requests, table, starts, ends, flat, width):
        for cell, span in spans(requests, starts, ends):
            flat[span] = table[cell]

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args, **kwargs):
            raise NotImplementedError(f"{self.__name__}.{name} has no CPU stand-in")

        return missing


class Finder:
    def find_spec(self, name, path=None, target=None):
        # scalar_type has to stay missing: SGLang has its own fallback for it.
        if name.split(".")[0] == "sgl_kernel" and name != "sgl_kernel.scalar_type":
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return Kernels(spec.name)

    def exec_module(self, module):
        pass


def let_torchvision_import(torch):
    """PyPI's torchvision is a CUDA build. Beside a CPU torch, its import trips over two missing operators."""
    if torch.version.cuda is None:
        LIBRARIES.append(library := torch.library.Library("torchvision", "FRAGMENT"))
        for name in ("nms", "qnms"):
            library.define(f"{name}(Tensor a, Tensor b, float c) -> Tensor")


def define_seeded_noise(sampler):
    """For requests with a seed, which SGLang's HTTP server passes on. Not the GPU's hash, so not its samples."""
    torch = sampler.torch

    def noise(seeds, positions, columns):
        keys = zip(seeds.tolist(), positions.tolist(), strict=True)
        generators = [torch.Generator().manual_seed(hash(key) % 2**32) for key in keys]
        return torch.stack([torch.randint(2**32, columns.shape, generator=g) for g in generators]).to(torch.uint32)

    sampler.murmur_hash32 = noise


def unpin_memory(backend):
    """SGLang's LoRA code pins its small tensors, which takes an accelerator."""
    torch = backend.torch

    def unpinned(make):
        return lambda *args, pin_memory=False, **options: make(*args, **options)

    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)
    torch.Tensor.pin_memory = lambda self: self


PATCHES = {
    "torch": let_torchvision_import,
    "sglang.srt.layers.sampler": define_seeded_noise,
    "sglang.srt.lora.backend.torch_backend": unpin_memory,
}
