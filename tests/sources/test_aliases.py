"""Which of a repo's files a name picks."""

import pytest

from nopal.errors import ModelError
from nopal.sources import names
from nopal.sources.choice import choose

# Some files of these repos, as other public projects name them. The first is the alias's.
SEEN = {
    "LiquidAI/LFM2-350M-GGUF": "LFM2-350M-Q4_K_M LFM2-350M-Q4_K_M-hip-optimized",
    "LiquidAI/LFM2-1.2B-GGUF": "LFM2-1.2B-Q4_K_M LFM2-1.2B-Q4_K_M-hip-optimized",
    "LiquidAI/LFM2-700M-GGUF": "LFM2-700M-Q4_K_M LFM2-700M-Q4_K_M-hip-optimized",
    "LiquidAI/LFM2-2.6B-GGUF": "LFM2-2.6B-Q4_K_M LFM2-2.6B-Q4_K_M-hip-optimized",
    "LiquidAI/LFM2-8B-A1B-GGUF": "LFM2-8B-A1B-Q4_K_M LFM2-8B-A1B-Q4_0",
    "LiquidAI/LFM2.5-1.2B-Instruct-GGUF": "LFM2.5-1.2B-Instruct-Q4_K_M LFM2.5-1.2B-Instruct-Q4_0",
    "LiquidAI/LFM3-1.7B-GGUF": "LFM3-1.7B-Q4_K_M",
    "ibm-granite/granite-4.0-h-tiny-GGUF": "granite-4.0-h-tiny-Q4_K_M",
    "unsloth/GLM-4.7-Flash-GGUF": "GLM-4.7-Flash-Q4_K_M GLM-4.7-Flash-Q8_0",
    "unsloth/Qwen3-Next-80B-A3B-Instruct-GGUF": " ".join(
        f"Qwen3-Next-80B-A3B-Instruct-{kind}" for kind in ("Q4_K_M", "Q2_K", "UD-IQ1_S")
    ),
    "unsloth/Qwen3-VL-4B-Instruct-GGUF": "Qwen3-VL-4B-Instruct-Q4_K_M mmproj-BF16 mmproj-F16",
    "unsloth/Qwen3.5-0.8B-GGUF": "Qwen3.5-0.8B-Q4_K_M",
    "unsloth/Qwen3.8-Flash-Next-GGUF": " ".join(
        [f"UD-Q4_K_XL/Qwen3.8-Flash-Next-UD-Q4_K_XL-0000{n}-of-00004" for n in range(1, 5)]
        + ["MTP/mtp-Qwen3.8-Flash-Next-Q4_K_M"]
    ),
    "unsloth/gemma-3-4b-it-GGUF": "gemma-3-4b-it-Q4_K_M gemma-3-4b-it-Q8_0",
    "bartowski/Llama-3.2-3B-Instruct-GGUF": "Llama-3.2-3B-Instruct-Q4_K_M",
    "ggml-org/gpt-oss-20b-GGUF": "gpt-oss-20b-MXFP4",
    "ggml-org/gpt-oss-120b-GGUF": "gpt-oss-120b-MXFP4",
    "mistralai/Ministral-3-3B-Instruct-2512-GGUF": "Ministral-3-3B-Instruct-2512-Q4_K_M",
    "nomic-ai/nomic-embed-text-v1.5-GGUF": "nomic-embed-text-v1.5.f16 nomic-embed-text-v1.5.Q4_K_M",
    "unsloth/Phi-4-mini-instruct-GGUF": "Phi-4-mini-instruct-Q4_K_M",
    "unsloth/Qwen3.5-35B-A3B-GGUF": "Qwen3.5-35B-A3B-Q4_K_M Qwen3.5-35B-A3B-UD-Q4_K_M",
    "unsloth/gemma-3-1b-it-GGUF": "gemma-3-1b-it-Q4_K_M",
    "unsloth/gemma-4-E2B-it-GGUF": "gemma-4-E2B-it-Q4_K_M gemma-4-E2B-it-Q4_0",
    "unsloth/gemma-4-E4B-it-GGUF": "gemma-4-E4B-it-Q4_K_M gemma-4-E4B-it-UD-Q4_K_XL mmproj-F16",
    "unsloth/gemma-4-31B-it-GGUF": "gemma-4-31B-it-Q4_K_M MTP/gemma-4-31B-it-MTP-Q8_0",
    "unsloth/gemma-4-26B-A4B-it-GGUF": (
        "gemma-4-26B-A4B-it-UD-Q4_K_M gemma-4-26B-A4B-it-UD-Q4_K_XL mmproj-BF16 "
        "mtp-gemma-4-26B-A4B-it MTP/mtp-gemma-4-26B-A4B-it-Q8_0"
    ),
}


def picked(name, stems):
    files = [f"{stem}.gguf" for stem in stems.split()]
    return choose(names.identify(name), files)[0].removesuffix(".gguf")


@pytest.mark.parametrize("repo", SEEN)
def test_an_alias_picks_its_file(repo):
    aliases = [alias for alias in names.aliases() if names.identify(alias).repo == repo]
    assert {picked(alias, SEEN[repo]) for alias in aliases} == {SEEN[repo].split()[0]}


@pytest.mark.parametrize(
    "beside",
    [
        *(f"{kind}-m-Q4_0" for kind in ("mtp", "MTP/mtp", "dflash", "DFlash2", "eagle3", "dspark")),
        *("MTP/m-Q4_0", "m-MTP-Q4_0", "m-Q4_0-mtp", "m.eagle3.Q4_0"),
        *("mmproj-m-Q4_0", "m.mmproj-Q4_0", "mmproj/m-Q4_0"),
    ],
)
def test_what_goes_beside_a_model_is_taken_only_by_its_own_name(beside):
    assert picked("me/m:Q4_0", f"m-Q4_0 {beside}") == "m-Q4_0"
    assert picked("me/m", f"m-Q8_0 {beside}") == "m-Q8_0"
    assert picked(f"me/m:{beside}.gguf", f"m-Q8_0 {beside}") == beside
    with pytest.raises(ModelError, match=r"no Q4_0 file.*one of Q8_0$"):
        picked("me/m:Q4_0", f"m-Q8_0 {beside}")


def test_a_model_may_have_mtp_in_its_name_but_a_head_alone_is_no_model():
    assert picked("me/m", "m-MTP-Q4_K_M m-MTP-Q8_0 mmproj-F16") == "m-MTP-Q4_K_M"
    with pytest.raises(ModelError, match="no GGUF file of a model"):
        picked("me/m", "mtp-m-Q4_0 mmproj-F16")


def test_a_variant_is_picked_by_a_word_of_its_name():
    assert picked("me/m:hip", "m-Q4_K_M m-Q4_K_M-hip-optimized") == "m-Q4_K_M-hip-optimized"
