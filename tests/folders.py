"""Looks into checkpoint folders, and edits them, without packweight."""

import json

from safetensors.torch import load_file


def stored_tensors(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def file_bytes(path):
    """Of one file, or of each in a folder."""
    return {file.name: file.read_bytes() for file in path.iterdir()} if path.is_dir() else path.read_bytes()


def edit_json(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))
