"""Runs a user's function that builds a network."""

import hashlib
import runpy
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn


def run_factory(path: Path, function: str) -> tuple[Any, list[Path]]:
    """What it returns, and the files of the modules beside it that it imported."""
    folder, before = path.parent, set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        names = runpy.run_path(str(path), run_name="histoaudit_factory")
        if not callable(names.get(function)):
            raise NameError(f"the file has no function '{function}'")
        built = names[function]()
    finally:
        sys.path.remove(str(folder))
        # Forgotten again, so that another factory's `utils`, or a changed one, is not taken for this one's.
        siblings = [
            _file_of(sys.modules.pop(name)) for name in sorted(sys.modules.keys() - before) if _is_in(name, folder)
        ]
    return built, [file for file in siblings if file.is_file()]


def built_sha256(network: Any, files: list[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        digest.update(file.read_bytes())
    for name, value in network.state_dict().items() if isinstance(network, nn.Module) else ():
        if isinstance(value, torch.Tensor):
            digest.update(name.encode())
            digest.update(value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _file_of(module: Any) -> Path:
    return Path(vars(module).get("__file__") or "")


def _is_in(module_name: str, folder: Path) -> bool:
    """As `import` from the folder would find it. A virtual environment inside the folder does not count."""
    own = folder.joinpath(*module_name.split("."))
    return hasattr(sys.modules[module_name], "__dict__") and _file_of(sys.modules[module_name]) in (
        own.with_suffix(".py"),
        own / "__init__.py",
    )
