"""Between the tensors of a folder and the parameters of a stock transformers model."""

from packweight.models.folder.config import model_class, read_generation_config, read_tokenizer
from packweight.models.folder.reading import iterate_model, read_model

__all__ = ["iterate_model", "model_class", "read_generation_config", "read_model", "read_tokenizer"]
