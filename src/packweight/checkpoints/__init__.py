"""Files to named tensors and back, one module per container. Knows no model."""
