"""Vision-language models whose tower lies in an mmproj file, or beside the language model in one of Ollama's."""
