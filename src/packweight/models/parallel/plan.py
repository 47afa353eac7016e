"""From `tp_plan` to the style of each layer that is split."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from packweight import upstream
from packweight.errors import PackweightError
from packweight.models.experts import is_experts
from packweight.models.parallel.layers import Style
from packweight.tensor.shares import share_edges

Plan = str | Mapping[str, str]

# Right for any linear layer, since the rest of the model sees no difference.
GATHERED = Style("outputs")
# transformers' names. None leaves a module whole.
STYLES = {
    "colwise": Style("outputs", shared_output=True),
    "colwise_gather_output": GATHERED,
    "rowwise": Style("inputs", shared_input=True),
    "rowwise_split_input": Style("inputs"),
    "embedding_rowwise": Style("tokens"),
    "experts": Style("experts"),
    "replicate": None,
    "replicated_with_grad_allreduce": None,
}
WAY_OUT = 'tp_plan="outputs" splits any model, with more communication'


def check_plan(plan: Any) -> None:
    if isinstance(plan, Mapping):
        if all(isinstance(name, str) and isinstance(style, str) and style in STYLES for name, style in plan.items()):
            return
    elif isinstance(plan, str) and plan in ("auto", "outputs"):
        return
    raise PackweightError(
        f'tp_plan is "auto", "outputs", or a dict from module names to {", ".join(STYLES)}; not {plan!r:.200}'
    )


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D)


def resolve(model: Any, plan: Plan, ranks: int) -> dict[str, Style]:
    modules = dict(model.named_modules())
    if isinstance(plan, str):
        styles = _stock_styles(model, modules) if plan == "auto" else {}
        styles |= {name: Style("experts") for name, module in modules.items() if is_experts(module)}
        table = model.get_input_embeddings()
        styles |= {name: Style("tokens") for name, module in modules.items() if module is table and _is_table(table)}
        styles |= {name: GATHERED for name, module in modules.items() if module is model.get_output_embeddings()}
        styles = _that_divide(styles, modules, ranks)
    else:
        styles = _given_styles(plan, modules)
    _follow_ties(model, styles)
    for name, style in styles.items():
        if style.shared_output and (heads := _heads(modules, name)) % ranks:
            raise PackweightError(
                f"the {heads} attention heads of {name} cannot be split among {ranks} ranks; {WAY_OUT}"
            )
    return styles


def _that_divide(styles: dict[str, Style], modules: dict[str, nn.Module], ranks: int) -> dict[str, Style]:
    """Leaves whole the layers with too few rows, and gathers the outputs in a block whose shares would not match."""
    small = {name for name, style in styles.items() if not _has_share_for_each(modules[name], style, ranks)}
    coupled = [name for name, style in styles.items() if style.shared_input or style.shared_output]
    uneven = [
        name for name in coupled if name in small or (styles[name].shared_output and _heads(modules, name) % ranks)
    ]
    blocks = tuple(name.rpartition(".")[0] + "." for name in uneven)
    styles = styles | {name: GATHERED for name in coupled if name.startswith(blocks)}
    return {name: style for name, style in styles.items() if _has_share_for_each(modules[name], style, ranks)}


def _has_share_for_each(module: nn.Module, style: Style, ranks: int) -> bool:
    shape = max((weight.shape for weight in module.parameters(recurse=False)), key=len)
    start, stop = share_edges(shape[style.by == "inputs" or isinstance(module, Conv1D)], ranks)[-1]
    return start < stop


def _is_table(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding)


def _suits(style: Style | None, module: nn.Module | None) -> bool:
    if style is None or module is None:
        return style is None
    if style.by == "inputs":
        return isinstance(module, nn.Linear)
    return {"outputs": is_linear, "tokens": _is_table, "experts": is_experts}[style.by](module)


def _matches(pattern: str, names: Any) -> list[str]:
    expression = re.compile(re.escape(pattern).replace(r"\*", r"[^.]+"))
    return [name for name in names if expression.fullmatch(name)]


def _given_styles(plan: Mapping[str, str], modules: dict[str, nn.Module]) -> dict[str, Style]:
    styles: dict[str, Style] = {}
    for pattern, word in plan.items():
        names, style = _matches(pattern, modules), STYLES[word]
        if not names:
            raise PackweightError(
                f"tp_plan's {pattern!r} names no module; give whole names, with * for a layer's number"
            )
        for name in names:
            if not _suits(style, modules[name]):
                raise PackweightError(f"tp_plan cannot split {name}, a {type(modules[name]).__name__}, as {word!r}")
        styles |= dict.fromkeys(names, style) if style else {}
    return styles


def _stock_styles(model: Any, modules: dict[str, nn.Module]) -> dict[str, Style]:
    """transformers' plan, less the blocks in which it uses a style that has no counterpart here."""
    styles, foreign = {}, set()
    names = [*modules, *dict(model.named_parameters())]
    for pattern, word in dict(upstream.tensor_parallel_plan(model)).items():
        for name in _matches(pattern, names):
            style = STYLES.get(word)
            if word not in STYLES or not _suits(style, modules.get(name)):
                block = name.rpartition(".")[0]
                if not is_experts(modules.get(name, modules[block])) and not _is_table(modules.get(name, model)):
                    foreign.add(block)
            elif style:
                styles[name] = style
    if foreign:
        warnings.warn(
            f"transformers splits {min(foreign)} and {len(foreign) - 1} other blocks in a way of their own; their "
            "packed layers are split by outputs instead, with more communication",
            stacklevel=2,
        )
    return {name: style for name, style in styles.items() if name.rpartition(".")[0] not in foreign}


def tied_layers(model: Any) -> list[list[str]]:
    """Each group of modules that share one weight."""
    groups: dict[str, list[str]] = {}
    for target, source in model.all_tied_weights_keys.items():
        if source.endswith(".weight"):
            groups.setdefault(source, [source]).append(target)
    return [[name.removesuffix(".weight") for name in group] for group in groups.values()]


def _follow_ties(model: Any, styles: dict[str, Style]) -> None:
    """Layers that share a weight are all split by its rows, or none is."""
    for group in tied_layers(model):
        if len({styles.get(name) for name in group}) > 1:
            for name in group:
                style = Style("tokens") if _is_table(model.get_submodule(name)) else GATHERED
                if styles.setdefault(name, style).by != style.by:
                    raise PackweightError(f"{' and '.join(group)} share a weight, so it can only be split by rows")


def _heads(modules: dict[str, nn.Module], name: str) -> int:
    """The attention heads in a layer's outputs, or 0."""
    block = modules[name.rpartition(".")[0]]
    head_size = getattr(block, "head_dim", None) or getattr(block, "head_size", None)
    heads, rest = divmod(getattr(modules[name], "out_features", 0), head_size or 1)
    return heads if head_size and not rest else 0
