"""Glue for transformers, diffusers and peft, which are imported only when used."""
