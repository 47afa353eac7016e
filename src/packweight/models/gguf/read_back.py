"""The header for a config, accepted only if it reads back, here and in llama.cpp, to the same computation."""

import copy
import functools
import warnings
from dataclasses import replace
from typing import Any

from packweight.architectures.header import Header
from packweight.architectures.llama_cpp import has_one_sided_window, loader_of
from packweight.architectures.record import Architecture, Values
from packweight.errors import PackweightError
from packweight.kernels.memory import return_freed_memory
from packweight.models.assemble import build_skeleton
from packweight.models.gguf.settings import WINDOW_FIELDS, derive_config, listed_entry, state_config
from packweight.models.gguf.trace import Trace, trace
from packweight.models.gguf.weights import export_tensors

_WAY_OUT = "; save to a folder"


class _UnstatedError(PackweightError):
    """Names the settings that a file would lose."""


def plan_header(config: Any, entry: Architecture) -> tuple[Values, Values, Values]:
    """llama.cpp's keys, the settings for our own key, and the tensors that are no parameters of the model."""
    config = copy.deepcopy(config)
    config.architectures = [entry.model_class] if entry.model_class else None
    entry.drop_multipliers(config)
    try:
        header, tensors = _first_plan(config, entry)
        header, own = _checked(header, config)
    except _UnstatedError as error:
        raise PackweightError(f"a {entry.name} GGUF file cannot state {error}{_WAY_OUT}") from error
    except Exception as error:  # configs and models reject values with errors of many kinds
        cause = str(error).removesuffix(_WAY_OUT)
        raise PackweightError(f"a {entry.name} GGUF file cannot describe this model: {cause:.400}{_WAY_OUT}") from error
    return_freed_memory()
    return dict(header.keys), own, tensors


def _first_plan(config: Any, entry: Architecture) -> tuple[Header, Values]:
    keys = state_config(config, entry)
    tensors = {name: keys.pop(name) for name in list(keys) if name.endswith(".weight")}
    weights = export_tensors(config, build_skeleton(copy.deepcopy(config)).state_dict().items())
    shapes = {name: tuple(tensor.shape) for name, tensor in (*tensors.items(), *weights)}
    header = Header(entry.name, keys, shapes, tensors.__getitem__)
    unused = loader_of(entry.name).unused_tensors(header)
    return replace(header, shapes=shapes | {name: tuple(t.shape) for name, t in unused.items()}), tensors | unused


def _checked(header: Header, config: Any) -> tuple[Header, Values]:
    loader, usual, entry = loader_of(header.architecture), listed_entry(header), listed_entry(header, config.model_type)
    assert entry is not None
    if misfit := loader.misfit(header):
        raise _UnstatedError(f"{_setting(config, misfit[0])}: {misfit[1]}")
    unmet = [demand for demand, met in loader.size_limits(header).items() if not met]
    source_trace = functools.cache(functools.partial(trace, config))

    def computes_the_same(other: Any, context: int) -> bool:
        return source_trace(context).matches(trace(other, context))

    # A file that llama.cpp does not open has only to be right here.
    theirs = derive_config(header if unmet else loader.view(header), entry, {})
    declared = length = header.get("context_length")
    window = getattr(config, "sliding_window", None) or length
    if (window < length and has_one_sided_window(header)) or not computes_the_same(theirs, length):
        # A window makes no difference in a context that it covers.
        declared = min(window, length)
        if declared == length or not computes_the_same(theirs, declared):
            raise _UnstatedError(_culprits(config, theirs, declared, source_trace(declared)))
        header = header.with_keys({"context_length": declared})

    own: Values = {} if usual and usual.model_type == config.model_type else {"model_type": config.model_type}
    ours = derive_config(header, entry, own)
    if declared < length or (getattr(config, "sliding_window", None) and "sliding_window" in _differing(config, ours)):
        own |= {name: value for name, value in _differing(config, ours).items() if name in WINDOW_FIELDS and value}
        ours = derive_config(header, entry, own)
    if (declared < length or _differing(ours, theirs)) and not computes_the_same(ours, length):
        raise _UnstatedError(_culprits(config, ours, length, source_trace(length)))
    if unmet:
        warnings.warn(
            f"only packweight reads this file: llama.cpp's {header.architecture} needs {' and '.join(unmet)}",
            stacklevel=4,
        )
    return header, own


def _differing(config: Any, other: Any) -> Values:
    """The fields of `config` that `other` does not share."""
    return {name: value for name, value in vars(config).items() if value != vars(other).get(name)}


def _culprits(config: Any, other: Any, context: int, expected: Trace) -> str:
    """The settings that change the computation when they alone take the other config's value."""
    differing = [name for name in _differing(config, other) | _differing(other, config) if not name.startswith("_")]
    culprits, entangled = [], []
    for name in differing:
        changed = copy.deepcopy(config)
        vars(changed).pop(name, None)
        vars(changed).update({name: vars(other)[name]} if name in vars(other) else {})
        try:
            if not expected.matches(trace(changed, context)):
                culprits.append(name)
        except Exception:  # it cannot change alone
            entangled.append(name)
    given = [name for name in culprits if name in vars(config)]
    return ", ".join(_setting(config, name) for name in given or culprits or entangled or differing)


def _setting(config: Any, name: str) -> str:
    return f"{name}={vars(config).get(name)!r:.200}"
