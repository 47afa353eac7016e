"""Mamba 2 layers, which Granite 4, Nemotron-H and Falcon-H1 store alike."""

from typing import Any

from packweight.architectures import transforms
from packweight.architectures.header import Header
from packweight.architectures.records.common import layer

# The config keys of Granite 4 and Falcon-H1.
KEYS = {
    "mamba_d_conv": "ssm.conv_kernel",
    "mamba_d_state": "ssm.state_size",
    "mamba_n_groups": "ssm.group_count",
    "mamba_n_heads": "ssm.time_step_rank",
}


def tensors(mixer: str) -> dict[str, Any]:
    names = {"in_proj": "ssm_in", "conv1d": "ssm_conv1d", "norm": "ssm_norm", "out_proj": "ssm_out"}
    names |= {"A_log": "ssm_a", "D": "ssm_d", "dt_bias": "ssm_dt.bias"}
    return layer({f"{mixer}.{name}": stored for name, stored in names.items()})


def transforms_of(mixer: str, groups: str) -> tuple[tuple[str, transforms.Transform], ...]:
    """`groups` is the config's name for the number of groups."""
    return (
        (rf"{mixer}\.conv1d\.weight", transforms.SQUEEZE_KERNEL),
        (rf"{mixer}\.(A_log|D)$", transforms.ONE_COLUMN),
        (rf"{mixer}\.A_log", transforms.NEGATIVE_EXP),
        (rf"{mixer}\.norm\.", transforms.row_for_each(groups)),
    )


def has_convolution_bias(header: Header) -> bool:
    return any(name.endswith("ssm_conv1d.bias") for name in header.shapes)
