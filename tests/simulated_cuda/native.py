"""Loads the compiled backend, which needs torch to be imported first."""

import json
from importlib.util import module_from_spec, spec_from_file_location

from simulated_cuda.build import LIBRARY, OPERATORS, built_folder

_folder = built_folder()
_spec = spec_from_file_location("_simulated_cuda", _folder / LIBRARY)
backend = module_from_spec(_spec)
_spec.loader.exec_module(backend)
cuda_operators: dict[str, dict[str, bool]] = json.loads((_folder / OPERATORS).read_text())
