"""The processor that turns images and text into a vision-language model's inputs. Pillow is all that it needs."""

import contextlib
import functools
import importlib.util
import inspect
import json
import tempfile
from pathlib import Path
from typing import Any, Unpack

import transformers
from tokenizers import AddedToken

from packweight.architectures.vision.record import Tower
from packweight.architectures.vision.table import tower_of_type
from packweight.checkpoints.mmproj import Mmproj, locate_mmproj
from packweight.checkpoints.source import HubOptions, Source, is_gguf, locate
from packweight.errors import PackweightError
from packweight.models.origin import write_files
from packweight.models.pretrained import open_model
from packweight.models.tokenizer import load_tokenizer
from packweight.models.vision.preprocessing import IMAGES, PROCESSOR, image_processor, stored_image_settings

_NUM2WORDS = importlib.util.find_spec("num2words") is not None
_SAFELY = {"trust_remote_code": False, "local_files_only": True}
# Put before a template that knows only text, it joins the parts of each message.
_JOINING = (
    "{%- set joined = namespace(messages=[]) -%}{%- for message in messages -%}"
    "{%- if message.content is string or not message.content -%}{%- set content = message.content -%}{%- else -%}"
    "{%- set content -%}{%- for part in message.content -%}"
    "{{- MARKER if part.type == 'image' else part.text -}}"
    "{%- endfor -%}{%- endset -%}{%- endif -%}"
    "{%- set joined.messages = joined.messages + [dict(message, content=content)] -%}"
    "{%- endfor -%}{%- set messages = joined.messages -%}"
)


def load_processor(source: Source, *, mmproj: Mmproj = True, **hub: Unpack[HubOptions]) -> Any:
    """The transformers processor of a vision-language model, with its tokenizer and chat template.

    Args:
        source: A checkpoint, as for `from_pretrained`.
        mmproj: For a GGUF file, its vision tower, as for `from_pretrained`. By default it is looked for.
        hub: The Hub's options.

    Example:
        >>> processor = pw.load_processor("vision.gguf", mmproj="mmproj-vision.gguf")
    """
    path = locate(source, weights=False, **hub)
    return read_processor(path, locate_mmproj(source, path, mmproj or True, **hub), load_tokenizer(path))


def read_processor(path: Path, mmproj: Path | None, tokenizer: Any) -> Any:
    """Of a folder, or of a GGUF file and its tower. The tokenizer gains the tokens that the processor names."""
    if mmproj is None and is_gguf(path):
        raise PackweightError(f"{path} holds no processor; load that of the model that it was made from")
    if mmproj is None:
        folder = path if path.is_dir() else path.parent
        return _from_folder(folder, folder, tokenizer)
    stored = open_model(path, mmproj=mmproj)
    with tempfile.TemporaryDirectory(prefix="packweight-") as name:
        files = stored.tower.files if stored.tower else {}
        write_files(Path(name), files | {"config.json": stored.config.to_json_string().encode()})
        return _from_folder(Path(name), path, tokenizer)


def _from_folder(folder: Path, source: Path, tokenizer: Any) -> Any:
    if not (folder / IMAGES).is_file() and not (folder / PROCESSOR).is_file():
        raise PackweightError(f"{source} takes no images, or lacks the {IMAGES} that says how")
    try:
        config = transformers.AutoConfig.from_pretrained(folder, **_SAFELY)
        if tower := tower_of_type(config.model_type):
            _name_tokens(tokenizer, tower, config)
        # An mmproj file has no settings for video.
        with_video = folder == source and transformers.is_torchvision_available()
        processor = _build(folder, config, tower, tokenizer, with_video)
        processor.chat_template = processor.chat_template or tokenizer.chat_template
        if tower and isinstance(processor.chat_template, str) and not _shows_images(processor, tower.marker):
            processor.chat_template = _JOINING.replace("MARKER", json.dumps(tower.marker)) + processor.chat_template
    except Exception as error:  # the files may hold anything
        raise PackweightError(f"cannot build the processor of {source}: {' '.join(str(error).split()):.400}") from error
    return processor


def _build(folder: Path, config: Any, tower: Tower | None, tokenizer: Any, with_video: bool) -> Any:
    if type(config) not in transformers.PROCESSOR_MAPPING:
        raise PackweightError(f"a {config.model_type} model takes no images")
    stock = transformers.PROCESSOR_MAPPING[type(config)]
    parts = {"tokenizer": tokenizer}
    if tower and not transformers.is_torchvision_available():
        files = {name: (folder / name).read_bytes() for name in (PROCESSOR, IMAGES) if (folder / name).is_file()}
        if (settings := stored_image_settings(files)) is None:
            raise PackweightError(f"it lacks {IMAGES}")
        parts["image_processor"] = image_processor(tower, settings)
    else:
        parts["image_processor"] = transformers.AutoImageProcessor.from_pretrained(folder, **_SAFELY)
    if "feature_extractor" in stock.get_attributes() and getattr(config, "audio_config", None):
        parts["feature_extractor"] = transformers.AutoFeatureExtractor.from_pretrained(folder, **_SAFELY)
    # SmolVLM 2's processor needs num2words, though only for video.
    if "video_processor" in stock.get_attributes() and with_video and (config.model_type != "smolvlm" or _NUM2WORDS):
        with contextlib.suppress(OSError, ValueError):  # the folder describes none
            parts["video_processor"] = transformers.AutoVideoProcessor.from_pretrained(folder, **_SAFELY)
    absent = tuple(name for name in stock.get_attributes() if name not in parts)
    stock = getattr(transformers, tower.processor) if tower and absent else stock
    stated = stock.get_processor_dict(folder, local_files_only=True)[0]
    accepted = inspect.signature(stock.__init__).parameters.keys() - {*parts, *absent}
    arguments = parts | dict.fromkeys(absent) | {name: value for name, value in stated.items() if name in accepted}
    return (_without(stock, absent) if absent else stock)(**arguments)


def _name_tokens(tokenizer: Any, tower: Tower, config: Any) -> None:
    named = {**tower.tokens, **tower.optional_tokens}
    whole = tokenizer.get_added_vocab()
    if cut := [token for token in dict.fromkeys([*tower.token_ids.values(), *named.values()]) if token not in whole]:
        tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in cut], special_tokens=True)
    for name, token in named.items():
        if name.endswith("_token") and not getattr(tokenizer, name, None):
            tokenizer.init_kwargs[name] = token
            vars(tokenizer).update({name: token, f"{name}_id": tokenizer.convert_tokens_to_ids(token)})
    name, token = next(iter(tower.token_ids.items()))
    if (found := tokenizer.convert_tokens_to_ids(token)) != getattr(config, name):
        raise PackweightError(f"its tokenizer has {found} for {token}, and its model takes {getattr(config, name)}")


def _shows_images(processor: Any, marker: str) -> bool:
    """Many files have the template of the language model alone."""
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}]
    try:
        return marker in processor.apply_chat_template(question)
    except Exception:  # a template can raise whatever Python's operators do
        return False


@functools.cache
def _without(stock: Any, absent: tuple[str, ...]) -> Any:
    """The processor class less its parts for video or sound. Every video processor needs torchvision."""

    class Remaining(transformers.ProcessorMixin):
        def __init__(self, *parts: Any, **named: Any) -> None:
            named = dict(zip(stock.get_attributes(), parts, strict=False)) | named
            super().__init__(**{name: value for name, value in named.items() if name not in absent})

    class Processor(stock, Remaining):
        @classmethod
        def get_attributes(cls) -> list[str]:
            return [name for name in stock.get_attributes() if name not in absent]

        def __call__(self, images: Any = None, text: Any = None, **options: Any) -> Any:
            for name, part in (("videos", "video_processor"), ("audio", "feature_extractor")):
                if part in absent and options.pop(name, None) is not None:
                    raise PackweightError(
                        f"this processor takes no {name}; that needs the model's folder, and torchvision for video"
                    )
            return super().__call__(images=images, text=text, **options)

        def __reduce__(self) -> Any:
            return _empty, (stock, absent), vars(self)

    Processor.__name__ = Processor.__qualname__ = stock.__name__  # which saving records
    return Processor


def _empty(stock: Any, absent: tuple[str, ...]) -> Any:
    return object.__new__(_without(stock, absent))
