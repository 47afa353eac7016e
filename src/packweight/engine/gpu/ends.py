"""From tokens to a decoder's inputs, and from its results to logits."""

from typing import Any

import torch
from torch import Tensor

from packweight.engine.decoder import Embedding, Ends, leaves
from packweight.engine.executor import Embedded
from packweight.engine.gpu.batch import Batch
from packweight.engine.gpu.products import Products
from packweight.kernels import triton as backend


def embed(ends: Ends, batch: Batch) -> Embedded:
    angles = []
    for rotary in ends.rotaries:
        turns = batch.positions[:, None] * rotary.frequencies.float().flatten()
        angles.append(_scaled(torch.cat([turns.cos(), turns.sin()], 1), rotary.scale))
    own, ids = ends.layer_embedding, batch.ids
    # Gemma 3n's table for the layers ends before its tokens for images and sound, which take its first row.
    layer_embeddings = _look_up(own, ids * (ids < own.table.outputs)) if own else None
    return Embedded(_look_up(ends.embedding, ids), angles, layer_embeddings)


def _look_up(embedding: Embedding, ids: Tensor) -> Tensor:
    table = embedding.table
    if table.dense is None:
        return _scaled(backend.gather(table.packed[0], ids, torch.float32), embedding.scale)
    return _scaled(table.dense.index_select(0, ids).float(), embedding.scale)


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x.mul_(scale)


def logits_of(ends: Ends, project: Products, hidden: Tensor) -> Tensor:
    logits = _scaled(project(ends.head, hidden, dtype=torch.float32), ends.logit_scale)
    return logits.div_(ends.softcap).tanh_().mul_(ends.softcap) if ends.softcap else logits


def fingerprint(ends: Ends) -> tuple[Any, ...]:
    """Equal for ends that give the same launches. It keeps no weight alive."""
    return tuple(
        (leaf.data_ptr(), leaf.dtype, leaf.shape, leaf.stride()) if isinstance(leaf, Tensor) else leaf
        for leaf in leaves(ends)
    )
