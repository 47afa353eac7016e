"""Tensor parallelism for transformers models: which layers are split, and how they run when they are."""
