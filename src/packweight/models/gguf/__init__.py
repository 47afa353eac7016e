"""Between GGUF files and transformers models. One table, architectures.py, serves both directions."""
