"""All that packweight changes in, or tells to, other libraries: transformers, peft, diffusers and torch.distributed.

`adoption.adopt` does it for a model, and `registration` for the libraries' own loaders. No class or function of
theirs is rewritten. Importing this package imports none of them.
"""
