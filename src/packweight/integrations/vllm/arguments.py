"""Points vLLM's arguments at a folder that holds all of a checkpoint but its weights, as packweight reads it."""

import hashlib
import shutil
import tempfile
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.platforms import current_platform

from packweight.errors import PackweightError
from packweight.integrations.vllm import NAME
from packweight.integrations.vllm.families import check_supported
from packweight.models.pretrained import StoredModel, open_model
from packweight.models.tokenizer import find_tokenizer

# Arguments that need dense weights, or another checkpoint.
_REFUSED = (
    *("enable_lora", "cpu_offload_gb", "offload_group_size", "quantization_config"),
    *("hf_config_path", "speculative_config", "spec_method", "spec_model"),
)


def redirect(arguments: Any) -> None:
    """`arguments` are vLLM's EngineArgs. A second call changes nothing."""
    folders = Path(envs.VLLM_CACHE_ROOT).absolute() / NAME
    if Path(arguments.model).parent == folders:
        return
    _check(arguments)
    hub = {"revision": arguments.revision, "token": arguments.hf_token, "cache_dir": arguments.download_dir}
    stored = open_model(arguments.model, **hub)
    if arguments.tokenizer == arguments.model:
        arguments.tokenizer = None
    needs_tokenizer = arguments.tokenizer is None and not arguments.skip_tokenizer_init
    folder = _write_folder(stored, folders, needs_tokenizer)
    arguments.served_model_name = arguments.served_model_name or arguments.model
    arguments.model, arguments.revision = str(folder), None
    arguments.quantization = arguments.load_format = NAME
    # vLLM would record a model once for all batches, but the rows that a rank's experts get depend on the batch.
    arguments.enforce_eager = True
    if current_platform.is_cpu() and arguments.pipeline_parallel_size > 1 and arguments.worker_cls == "auto":
        arguments.worker_cls = f"{__package__}.cpu_pipeline.PipelineWorker"


def _check(arguments: Any) -> None:
    given = [name for name in _REFUSED if getattr(arguments, name)]
    allowed = {"quantization": (None, NAME), "load_format": ("auto", NAME), "model_impl": ("auto", "vllm")}
    allowed |= {"runner": ("auto", "generate"), "convert": ("auto", "none")}
    given += [name for name, values in allowed.items() if getattr(arguments, name) not in values]
    if given:
        option = f"--{given[0].replace('_', '-')}={getattr(arguments, given[0])}"
        raise PackweightError(f"packweight does not run in vLLM with {option}; leave it out")


def _write_folder(stored: StoredModel, folders: Path, needs_tokenizer: bool) -> Path:
    """It is named by its content, so servers that start together, or again, share one."""
    model, source = stored.skeleton(), stored.checkpoint.path.absolute()
    config = model.config
    check_supported(config)
    config.quantization_config = {"quant_method": NAME, "source": str(source)}
    tokenizer = find_tokenizer(source) if needs_tokenizer else None
    if needs_tokenizer and tokenizer is None:
        raise PackweightError(f"{source} has no tokenizer; give one with --tokenizer")
    folders.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=folders))
    try:
        config.to_json_file(draft / "config.json")
        model.generation_config.to_json_file(draft / "generation_config.json")
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)
        folder = folders / _digest(draft)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        digest.update(f"{path.relative_to(folder)}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:32]
