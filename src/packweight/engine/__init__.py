"""Runs a described decoder on sequences that each have their own state. It knows nothing of transformers."""
