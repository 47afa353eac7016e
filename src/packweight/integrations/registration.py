"""Registers our quantizers with transformers and diffusers, as soon as those libraries have their registries.

Neither looks for plug-ins, and importing them takes seconds, which `import packweight` and the command line must not.
So until then a finder waits on `sys.meta_path`. It changes how no module is found, and leaves when its work is done.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# Each registry, with the module of ours that enters itself there when it is imported.
_QUANTIZERS = {
    "transformers.quantizers.auto": "packweight.integrations.transformers.quantizer",
    "diffusers.quantizers.auto": "packweight.integrations.diffusers",
}


class _Registrar:
    def __init__(self, registry: str) -> None:
        self._registry = registry

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == self._registry else None
        if spec is not None:
            loader: Any = spec.loader  # this module's own
            run = loader.exec_module

            def run_and_register(module: ModuleType) -> None:
                del loader.exec_module
                run(module)
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                importlib.import_module(_QUANTIZERS[name])

            loader.exec_module = run_and_register
        return spec


def register_quantizers() -> None:
    for registry, quantizer in _QUANTIZERS.items():
        if registry in sys.modules:
            importlib.import_module(quantizer)
        else:
            sys.meta_path.insert(0, _Registrar(registry))
