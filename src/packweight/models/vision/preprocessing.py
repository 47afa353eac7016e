"""A processor's settings, between a tower's header and the files in which a folder holds them."""

import importlib
import json
import re
from collections.abc import Mapping
from typing import Any

from packweight.architectures.header import Header
from packweight.architectures.record import Values
from packweight.architectures.vision.record import Tower
from packweight.checkpoints.folder.companions import PROCESSOR_TEMPLATE

PROCESSOR, IMAGES = "processor_config.json", "preprocessor_config.json"

_STATISTICS = {"image_mean": 0.0, "image_std": 1.0}  # with the values that change nothing
_CLASSES = re.compile(r"_.*|.*_(type|class)|auto_map|backend")


def derive_settings(header: Header, tower: Tower, config: Any, own: Values) -> Values:
    """The processor's arguments, with the image processor's under "image_processor"."""
    settings = tower.preprocessing(header, config)
    images = settings["image_processor"]
    for name, neutral in _STATISTICS.items():
        if values := header.get(f"vision.{name}", None):
            images[name] = [float(f"{value:.8g}") for value in values[:3]]
            images |= {"do_normalize": True} if set(images[name]) != {neutral} else {}
    images |= _plain(own.get("image_processor", {}))
    return settings


def processor_files(header: Header, tower: Tower, config: Any, own: Values) -> dict[str, bytes]:
    settings: Values = derive_settings(header, tower, config, own) | {"processor_class": tower.processor}
    images = settings.pop("image_processor") | {"image_processor_type": tower.image_processor[1]}
    files = {PROCESSOR: settings, IMAGES: images}
    files |= {PROCESSOR_TEMPLATE: {"chat_template": own["chat_template"]}} if "chat_template" in own else {}
    return {name: json.dumps(content, indent=2).encode() for name, content in files.items()}


def stored_image_settings(files: Mapping[str, bytes]) -> Values | None:
    nested = json.loads(files.get(PROCESSOR, b"{}")).get("image_processor")
    return nested or (json.loads(files[IMAGES]) if IMAGES in files else None)


def image_processor(tower: Tower, settings: Values) -> Any:
    """The class that needs no torchvision. It fills in its defaults."""
    package, name = tower.image_processor
    # From its module, since transformers 5.17 itself takes some of them to need torchvision.
    module = importlib.import_module(f"transformers.models.{package}.image_processing_pil_{package}")
    return getattr(module, f"{name}Pil")(**_plain(settings))


def statistics_keys(images: Any) -> Values:
    def three(value: Any) -> list[float]:
        return [*map(float, value if isinstance(value, list | tuple) else [value] * 3)]

    return {
        f"vision.{name}": three(getattr(images, name) if images.do_normalize else neutral)
        for name, neutral in _STATISTICS.items()
    }


def differences(images: Any, other: Any) -> Values:
    """The settings that make the image processor `other` equal to this one."""
    ours, theirs = (_plain(json.loads(each.to_json_string())) for each in (images, other))
    stated = _STATISTICS if images.do_normalize else ()
    return {name: value for name, value in ours.items() if value != theirs.get(name) and name not in stated}


def _plain(settings: Values) -> Values:
    """Less what names a class or code."""
    return {name: value for name, value in settings.items() if not _CLASSES.fullmatch(name)}
