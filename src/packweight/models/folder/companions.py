"""Gives a folder what its model needs beside the weights: tokenizer, templates, processor and embedding modules."""

import warnings
from typing import Any

from packweight.checkpoints.folder.companions import PROCESSOR_TEMPLATE, TOKENIZER, companions_in
from packweight.checkpoints.folder.output import FolderOutput
from packweight.checkpoints.paths import in_hub_cache
from packweight.errors import PackweightError
from packweight.models.origin import Origin, check_vocabulary, origin_of, write_files


def write_companions(output: FolderOutput, model: Any, tokenizer: Any, keep_present: bool) -> None:
    """Copies those of the model's source, with `tokenizer` in place of its own if one is given.

    With `keep_present`, those that the folder has are known to be this model's, and stay.
    """
    origin, present = origin_of(model), companions_in(output.target) if keep_present else []
    found = {name: (output.target / name).read_bytes() for name in present if TOKENIZER.fullmatch(name)}
    has_own = found not in ({}, {name: data for name, data in origin.files.items() if TOKENIZER.fullmatch(name)})
    if tokenizer is None and not has_own:
        check_vocabulary(model)
        if not _can_be_copied(origin):
            tokenizer = origin.tokenizer()
        elif not origin.has_tokenizer and model.name_or_path and (not origin.path or in_hub_cache(origin.path)):
            warnings.warn(
                f"{output.path} gets no tokenizer, as none is on this machine for {model.name_or_path}; "
                "pw.save takes one as tokenizer=",
                stacklevel=2,
            )

    def is_superseded(name: str) -> bool:
        return bool(
            TOKENIZER.fullmatch(name) or (name == PROCESSOR_TEMPLATE and getattr(tokenizer, "chat_template", 0))
        )

    output.kept |= {name for name in present if tokenizer is None or not is_superseded(name)}
    left_out = {"config.json", *output.kept, *filter(is_superseded, origin.files if tokenizer or has_own else ())}
    write_files(output.draft, {name: content for name, content in origin.files.items() if name not in left_out})
    if tokenizer is not None:
        save_tokenizer(output, tokenizer)


def save_tokenizer(output: FolderOutput, tokenizer: Any) -> None:
    try:
        tokenizer.save_pretrained(output.draft)
    except Exception as error:  # `tokenizers` reports even a full disk with the bare type
        raise PackweightError(
            f"cannot write the tokenizer of {output.path}, which is left as it was: {error}"
        ) from error


def _can_be_copied(origin: Origin) -> bool:
    """Not from a GGUF file, and not where the files need code of their own, which stays behind."""
    needs_code = b'"auto_map"' in origin.files.get("tokenizer_config.json", b"")
    return not (origin.gguf_keys or needs_code or b'"chatglm"' in origin.files.get("config.json", b""))
