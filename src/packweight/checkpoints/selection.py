"""Picks, from the file names of a folder or a Hub repository, those that make up the checkpoint."""

import re
from pathlib import PurePosixPath

from packweight.checkpoints.gguf.checkpoint import SHARD_NAME
from packweight.errors import PackweightError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

# In order of preference: repositories often hold the same weights in several forms.
_WEIGHT_NAMES = (
    r"(model|diffusion_pytorch_model|output)(-\d+-of-\d+)?\.safetensors",
    r"[^/]+\.safetensors",
    r"(diffusion_)?pytorch_model(-\d+-of-\d+)?\.bin",
    r"adapter_model\.bin",
)
_DESCRIPTION_NAMES = r"[^/]+\.(json|jinja|model|tiktoken)|(merges|vocab)\.txt|additional_chat_templates/[^/]+\.jinja"
# Vision towers, draft models and importance matrices lie beside a model. Inside a name, the words of the last two
# may be the model's own, so they only break a tie.
_SIDECAR = re.compile(r"(?i:mmproj|^imatrix)|^(mtp|dflash|eagle3|dspark)-")
_MAYBE_SIDECAR = re.compile(r"(?i:imatrix$)|[-._](imatrix|mtp|dflash|eagle3|dspark)([-._]|$)")


def weight_names(names: list[str], adapter: bool = False) -> list[str]:
    """The safetensors or PyTorch files at the top level: with `adapter`, only peft's."""
    if adapter:
        return [name for name in ADAPTER_WEIGHTS if name in names][:1]
    for pattern in _WEIGHT_NAMES:
        if found := [name for name in names if re.fullmatch(pattern, name)]:
            return found
    return []


def description_names(names: list[str]) -> list[str]:
    """Configs, indexes and tokenizer files; never code."""
    return [name for name in names if re.fullmatch(_DESCRIPTION_NAMES, name)]


def refuse_lookalike(source: object, names: list[str]) -> None:
    """For a folder without weights of its own: says what it is instead, if its files tell."""
    if ADAPTER_CONFIG in names:
        raise PackweightError(
            f"{source} is a peft adapter, not a model; load its base model, and give this as adapter= or --adapter"
        )
    if "model_index.json" in names:
        raise PackweightError(
            f"{source} is a whole diffusers pipeline; name one of its components, as in FOLDER/transformer or "
            'with subfolder="transformer"'
        )


def choose_gguf(source: str, names: list[str], tag: str | None) -> list[str]:
    """The one file, or the shards of the one split file, that `tag` picks among the GGUF files `names`."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        shard = SHARD_NAME.fullmatch(name)
        models.setdefault(shard["stem"] if shard else name.removesuffix(".gguf"), []).append(name)
    if not models:
        raise PackweightError(f"{source} holds no GGUF file{'' if tag else ', and no safetensors or PyTorch weights'}")
    wanted = list(models) if tag and _SIDECAR.search(PurePosixPath(tag).name) else _without(_SIDECAR, list(models))
    found = _without(_MAYBE_SIDECAR, _matches({stem: models[stem] for stem in wanted}, tag) if tag else wanted)
    if len(found) == 1:
        return models[found[0]]
    choices = ", ".join(found or models)
    if not found:
        raise PackweightError(f"{source} has no GGUF file for {tag!r}; it has: {choices}")
    raise PackweightError(f"{source} holds several GGUF files; choose one as in '{source}:{found[0]}' from: {choices}")


def _without(pattern: re.Pattern[str], stems: list[str]) -> list[str]:
    """Less those whose file name has the pattern, unless all have it."""
    return [stem for stem in stems if not pattern.search(PurePosixPath(stem).name)] or stems


def _matches(models: dict[str, list[str]], tag: str) -> list[str]:
    """The closest kind of match wins, so that Q4_K is not Q4_K_M, F16 is not BF16 and Q6_K is not UD-Q6_K."""
    word = re.escape(tag)
    exact = [stem for stem, files in models.items() if tag in (stem, *files, PurePosixPath(files[0]).name)]
    patterns = (rf"(^|[-./])(?<!\bUD-){word}$", rf"(^|[-./_]){word}$", rf"(^|[-./]){word}[-./]")
    loose = ([stem for stem in models if re.search(pattern, stem, re.IGNORECASE)] for pattern in patterns)
    return exact or next(filter(None, loose), [])
