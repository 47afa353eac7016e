"""Integer codes with a scale, and perhaps a zero point, for each group of inputs: GPTQ, AWQ, compressed-tensors."""
