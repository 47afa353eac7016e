"""The towers that mmproj files are read as and written from."""

from packweight.architectures.vision import gemma4, qwen, siglip
from packweight.architectures.vision.record import Tower

TOWERS: tuple[Tower, ...] = (siglip.IDEFICS3, siglip.GEMMA3, gemma4.GEMMA4, *qwen.TOWERS)


def tower_of_type(model_type: str) -> Tower | None:
    return next((tower for tower in TOWERS if model_type in (tower.model_type, *tower.written_too)), None)
