"""A plug-in for vLLM: `vllm serve SOURCE --quantization packweight`. Only vLLM imports these modules."""

NAME = "packweight"
