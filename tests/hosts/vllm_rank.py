"""One rank of vLLM, which runs several checkpoints since it starts slowly: `vllm_rank.py FOLDER RANK RANKS`.

It reads FOLDER/jobs.json, and writes each job's tokens or error to FOLDER/RANK.json.
"""

import json
import os
import sys
import traceback
from pathlib import Path

import torch
from vllm import LLM, ModelRegistry, SamplingParams

import packweight as pw


def held_weights(model):
    weights = model.named_parameters()
    return {name: [weight.format, weight.nbytes] for name, weight in weights if isinstance(weight, pw.PackedTensor)}


def best_first(logprobs):
    return sorted((each.logprob for each in logprobs.values()), reverse=True)


def run(job, engines):
    options = {"quantization": "packweight", "dtype": "float32", "max_model_len": 128, "max_num_seqs": 4}
    options |= {"kv_cache_memory_bytes": 32 << 20, "distributed_executor_backend": "external_launcher"}
    if known := ModelRegistry.models.get(job["architecture"]):  # spares the process that would inspect the class
        ModelRegistry.register_model(job["architecture"], known.load_model_cls())
    llm = LLM(job["source"], **options | job["options"])
    engines.append(llm)  # an engine that is dropped takes the process groups with it
    with pw.precision("exact"):
        answers = llm.generate(job["prompts"], SamplingParams(temperature=0, max_tokens=job["tokens"], logprobs=5))
    outputs = [answer.outputs[0] for answer in answers]
    return {
        "tokens": [list(output.token_ids) for output in outputs],
        "logprobs": [[value for step in output.logprobs for value in best_first(step)] for output in outputs],
        "weights": llm.apply_model(held_weights)[0],
        "quantization": llm.model_config.quantization,
        "folder": llm.model_config.model,
    }


def main(folder, rank, ranks):
    # vLLM wants an address, but a group that has met through a file opens no port for that.
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=int(rank), world_size=int(ranks))
    results, engines = {}, []
    for name, job in json.loads((folder / "jobs.json").read_text()).items():
        try:
            results[name] = run(job, engines)
        except Exception as error:
            if int(ranks) > 1:  # the others would wait for this one
                raise
            traceback.print_exc()
            results[name] = {"error": f"{type(error).__name__}: {error}"}
        (folder / f"{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
