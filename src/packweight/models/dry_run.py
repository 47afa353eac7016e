"""Loads a checkpoint onto the meta device, to tell what really loading it would give."""

from typing import NamedTuple

from packweight.checkpoints.base import Checkpoint
from packweight.errors import PackweightError
from packweight.formats.host import on_cpu
from packweight.models.fused.forward import path_on_cpu
from packweight.models.pretrained import open_model
from packweight.models.tokenizer import load_tokenizer


class Verdict(NamedTuple):
    """Each problem is the error that loading would raise."""

    model: str | None = None  # the name of its class
    execution_path: str | None = None
    model_problem: str | None = None
    tokenizer_problem: str | None = None


@on_cpu()
def dry_run(checkpoint: Checkpoint) -> Verdict:
    """It holds one weight at a time."""
    try:
        model = open_model(checkpoint).build(None, "meta")
    except PackweightError as error:
        return Verdict(model_problem=str(error))
    verdict = Verdict(type(model).__name__, path_on_cpu(model))
    try:
        load_tokenizer(checkpoint.path)
    except PackweightError as error:
        return verdict._replace(tokenizer_problem=str(error))
    return verdict
