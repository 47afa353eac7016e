"""The worker for pipeline stages on a CPU."""

from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker


class PipelineWorker(CPUWorker):
    def compile_or_warm_up_model(self) -> Any:
        # A dummy batch makes the buffers between stages, and in eager mode vLLM's own worker runs none.
        self.execute_dummy_batch()
        return super().compile_or_warm_up_model()
