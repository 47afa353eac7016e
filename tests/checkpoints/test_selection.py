import pytest

import packweight as pw
from packweight.checkpoints.selection import choose_gguf

SIDECARS = ["mmproj-m-Q8_0", "m.mmproj-F16", "mtp-m-Q8_0", "dflash-m-Q8_0", "Q8_0/eagle3-m-Q8_0", "dspark-m-F16"]
SIDECARS += ["imatrix", "imatrix_maker"]


def choose(stems, tag):
    return choose_gguf("repo", [f"{stem}.gguf" for stem in stems], tag)[0].removesuffix(".gguf")


@pytest.mark.parametrize("tag", [None, "Q8_0"])
@pytest.mark.parametrize("model", ["m-Q8_0", "m-UD-Q8_0", "smtp-m-Q8_0", "m-MTP-Q8_0", "m-mtp-Q8_0", "m-Q8_0-imatrix"])
def test_the_files_beside_a_model_are_passed_over(model, tag):
    assert choose([*SIDECARS, model], tag) == model


def test_a_word_inside_a_name_only_breaks_a_tie():
    assert choose(["m-Q8_0", "m-eagle3-Q8_0", "m.imatrix"], None) == "m-Q8_0"
    assert choose(["m-Q8_0", "m-IQ2_M-imatrix"], "IQ2_M") == "m-IQ2_M-imatrix"
    with pytest.raises(pw.PackweightError, match="several"):
        choose(["m-Q8_0", "smtp-m-Q8_0"], "Q8_0")


def test_a_sidecar_is_taken_only_by_its_name_or_if_it_is_alone():
    assert choose([*SIDECARS, "m-Q8_0"], "mtp-m-Q8_0.gguf") == choose(["mtp-m-Q8_0"], None) == "mtp-m-Q8_0"
    with pytest.raises(pw.PackweightError, match="no GGUF file for 'F16'"):
        choose([*SIDECARS, "m-Q8_0"], "F16")
