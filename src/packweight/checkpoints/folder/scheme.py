"""The schemes by which folders store quantized weights, and the one that writes each format."""

from collections.abc import Collection

from packweight.checkpoints.folder.awq import Awq
from packweight.checkpoints.folder.base import Scheme
from packweight.checkpoints.folder.bnb import Bitsandbytes
from packweight.checkpoints.folder.bnb8 import Bitsandbytes8
from packweight.checkpoints.folder.chatglm import ChatGlm
from packweight.checkpoints.folder.compressed_tensors import CompressedTensors
from packweight.checkpoints.folder.exl2 import Exl2Scheme
from packweight.checkpoints.folder.float8 import ScaledFloat8
from packweight.checkpoints.folder.fp8 import Fp8
from packweight.checkpoints.folder.gptq import Gptq
from packweight.checkpoints.folder.higgs import HiggsScheme
from packweight.checkpoints.folder.modelopt import ModelOpt
from packweight.checkpoints.folder.mxfp4 import Mxfp4
from packweight.checkpoints.folder.own import OwnScheme
from packweight.formats.blocks import FLOAT_BLOCKS, GGUF_BLOCKS
from packweight.formats.layout import Layout

SCHEMES: dict[str, type[Scheme]] = {
    scheme.name: scheme
    for scheme in (
        *(Bitsandbytes, Bitsandbytes8, ChatGlm, HiggsScheme, Exl2Scheme, ScaledFloat8, OwnScheme),
        *(Gptq, Awq, CompressedTensors, Fp8, ModelOpt, Mxfp4),
    )
}
SCHEME_OF_FORMAT = {format: name for name, scheme in SCHEMES.items() for format in scheme.formats}


def lacks_writer(layouts: Collection[Layout]) -> bool:
    """Whether they are in a format or a mix that folders are read with, but not written with."""
    schemes = [SCHEME_OF_FORMAT.get(each.format) for each in layouts if each.format not in GGUF_BLOCKS | FLOAT_BLOCKS]
    return any(name is None or not SCHEMES[name].holds(layouts) for name in set(schemes))
