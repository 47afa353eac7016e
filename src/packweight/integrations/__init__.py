"""All that packweight changes in, or tells to, other libraries. docs/architecture.md lists how each learns of it.

`adoption.adopt` does it for a model, and `registration` for the libraries' own loaders. Importing this package imports
none of them.
"""
