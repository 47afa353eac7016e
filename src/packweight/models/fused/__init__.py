"""The fused step: a stock model's decoder layers run on the engine wherever that gives what its modules would."""

from packweight.models.fused.forward import execution_path, fused_step, use_fused_step

__all__ = ["execution_path", "fused_step", "use_fused_step"]
