"""Python runs this in every process under run.sh, SGLang's children included. Each patch waits for its module."""

import sys
from importlib.machinery import PathFinder

import sglang_dspark
import sglang_kernels

PATCHES = sglang_kernels.PATCHES | sglang_dspark.PATCHES


class AfterImport:
    def find_spec(self, name, path=None, target=None):
        if name not in PATCHES or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            PATCHES[name](module)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path[:0] = [AfterImport(), sglang_kernels.Finder()]
