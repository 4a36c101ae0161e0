"""With SIMULATED_CUDA set, installs the simulated device in any process as soon as it has imported torch."""

import os
import sys
from importlib.machinery import PathFinder

_TESTS = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "simulated_cuda":  # with all of tests/ on the path, its folders would hide other packages
            return PathFinder.find_spec(name, [_TESTS])
        if name != "torch" or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            from simulated_cuda.runtime import install

            install()

        spec.loader.exec_module = execute_and_install
        return spec


if os.environ.get("SIMULATED_CUDA"):
    sys.meta_path.insert(0, _Finder)
