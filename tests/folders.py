"""Looks into checkpoint folders, and edits them, without packweight."""

import json

from safetensors.torch import load_file


def stored_tensors(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def file_bytes(path):
    """Of one file, or of each under a folder."""
    if not path.is_dir():
        return path.read_bytes()
    return {file.relative_to(path).as_posix(): file.read_bytes() for file in path.rglob("*") if file.is_file()}


def edit_json(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))
