"""`device_map`: accelerate places whole layers on devices, by the bytes that they really take."""

import contextlib
import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from packweight import upstream
from packweight.errors import PackweightError
from packweight.models.equip import memory_footprint
from packweight.models.placement import Device, resolve_device

DeviceMap = Device | Mapping[str, Device]
MaxMemory = Mapping[int | str, int | str]

STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
_UNLIMITED = 1 << 62


def spreads(device_map: DeviceMap | None) -> bool:
    """False for the name of a single device."""
    return isinstance(device_map, Mapping) or (isinstance(device_map, str) and device_map in STRATEGIES)


def main_device(device_map: DeviceMap, max_memory: MaxMemory | None) -> torch.device:
    """Where layers that are kept on the CPU will run. This also checks both arguments, before anything is loaded."""
    if importlib.util.find_spec("accelerate") is None:
        raise PackweightError("device_map needs accelerate: pip install accelerate")
    devices = list(device_map.values() if isinstance(device_map, Mapping) else _budgets(max_memory))
    if "disk" in devices:
        raise PackweightError('packed weights are not offloaded to "disk"; use "cpu", or a smaller format')
    resolved = [resolve_device(device) for device in devices]
    return next((device for device in resolved if device.type != "cpu"), torch.device("cpu"))


def spread(model: Any, device_map: DeviceMap, max_memory: MaxMemory | None) -> Any:
    """Moves the layers of a model that is on the CPU, and adds the hooks that move activations after them."""
    from accelerate import dispatch_model
    from accelerate.utils import check_device_map

    places = dict(device_map) if isinstance(device_map, Mapping) else plan_devices(model, str(device_map), max_memory)
    places = {name: str(place) if isinstance(place, torch.device) else place for name, place in places.items()}
    try:
        check_device_map(model, places)
    except ValueError as error:
        raise PackweightError(f"{error!s:.300}. Name each of them, or a module above them, in device_map") from error
    first = next((place for place in places.values() if place != "cpu"), "cpu")
    return dispatch_model(model, places, main_device=first, skip_keys=upstream.unplaced_inputs(model) or None)


def plan_devices(model: Any, strategy: str, max_memory: MaxMemory | None) -> dict[str, Device]:
    from accelerate.utils import get_balanced_memory, infer_auto_device_map

    budgets, whole = _budgets(max_memory), list(upstream.unsplit_modules(model))
    # accelerate would count the memory that the model takes now, and more for layers that come from a disk.
    room_on_cpu = budgets.get("cpu", 0) if max_memory else _UNLIMITED
    with _as_bytes(model):
        if strategy != "sequential":
            given = budgets if max_memory else None
            budgets = get_balanced_memory(model, given, whole, low_zero=strategy == "balanced_low_0")
        places = dict(infer_auto_device_map(model, {**budgets, "cpu": _UNLIMITED}, whole))
    on_cpu = tuple(f"{name}." if name else "" for name, place in places.items() if place == "cpu")
    needed = sum(weight.nbytes for name, weight in model.named_parameters() if f"{name}.".startswith(on_cpu))
    if needed > room_on_cpu:
        raise PackweightError(
            f"the model takes {memory_footprint(model):,} bytes, and max_memory leaves {needed:,} of them to the CPU, "
            f'where it allows {room_on_cpu:,}; raise max_memory["cpu"], or use a smaller format'
        )
    return places


def _budgets(max_memory: MaxMemory | None) -> dict[int | str, int]:
    from accelerate.utils import get_max_memory

    try:
        budgets = get_max_memory(dict(max_memory) if max_memory else None)
        return {device: int(size) for device, size in budgets.items() if size and device != "disk"}
    except (TypeError, ValueError) as error:
        raise PackweightError(f'max_memory is a dict such as {{0: "20GiB", "cpu": "64GiB"}}: {error}') from error


@contextlib.contextmanager
def _as_bytes(model: nn.Module) -> Iterator[None]:
    """accelerate sizes a parameter by its shape and dtype, so for a moment each is an empty tensor of its bytes."""
    real = [(upstream.parameters_of(module), dict(upstream.parameters_of(module))) for module in model.modules()]
    sized = {
        weight: nn.Parameter(torch.empty(weight.nbytes, dtype=torch.uint8, device="meta"), requires_grad=False)
        for weight in model.parameters()
    }
    try:
        for table, weights in real:
            table.update({name: sized[weight] for name, weight in weights.items() if weight is not None})
        yield
    finally:
        for table, weights in real:
            table.update(weights)
