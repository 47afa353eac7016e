"""Sentence embeddings: the pooling that comes with a model, in a sentence-transformers folder or a GGUF file."""
