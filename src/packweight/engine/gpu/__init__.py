"""The executor for NVIDIA's GPUs: the packed products, and a few fused Triton kernels between them.

Nothing in a step reads a tensor on the host. Whatever changes from step to step, such as lengths and the addresses of
the sequences' states, reaches the kernels through one table on the device, so a decode step replays as a CUDA graph.
"""

from packweight.engine.gpu.executor import GpuExecutor

__all__ = ["GpuExecutor"]
