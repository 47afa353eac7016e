"""transformers: its quantizer, and the methods of its models that have to know of packed weights."""
