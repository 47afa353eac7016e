"""Between the tensors of a folder and the parameters of a stock transformers model."""
