"""The schemes by which folders store quantized weights, and the one that writes each format."""

from packweight.checkpoints.folder.base import Scheme
from packweight.checkpoints.folder.bnb import Bitsandbytes
from packweight.checkpoints.folder.chatglm import ChatGlm
from packweight.checkpoints.folder.exl2 import Exl2Scheme
from packweight.checkpoints.folder.float8 import ScaledFloat8
from packweight.checkpoints.folder.higgs import HiggsScheme
from packweight.checkpoints.folder.own import OwnScheme

SCHEMES: dict[str, type[Scheme]] = {
    scheme.name: scheme for scheme in (Bitsandbytes, ChatGlm, HiggsScheme, Exl2Scheme, ScaledFloat8, OwnScheme)
}
SCHEME_OF_FORMAT = {format: name for name, scheme in SCHEMES.items() for format in scheme.formats}
