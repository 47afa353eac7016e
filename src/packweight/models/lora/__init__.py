"""Saved LoRAs: peft's folders and llama.cpp's files, read as changes to a model's parameters, merged and written."""
