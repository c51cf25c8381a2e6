"""A model's image tower and draft head are found from its name."""

import pytest

import nopal
import seeing
from commands import output
from nopal import sources
from nopal.sources import companions
from nopal.testing import tiny_model

ASKED = seeing.asking(seeing.picture(80, 60))


def stored():
    return sorted(path.name for path in sources.cache.root().parents[1].rglob("*.gguf"))


@pytest.mark.parametrize(
    ("files", "model", "expected"),
    [
        ("mmproj-BF16 mmproj-F16 mmproj-F32", "m", "mmproj-F16"),
        ("mmproj-m-Q8_0 m.mmproj-f16", "Q4/m", "m.mmproj-f16"),
        ("mmproj-F16 big/mmproj-F32 small/mmproj-F16", "big/m", "big/mmproj-F32"),
        ("other/mmproj-F16 mtp-m", "m", None),
    ],
)
def test_the_nearest_tower_is_chosen(files, model, expected):
    listed = [f"{stem}.gguf" for stem in files.split()]
    found = companions.choose(listed, f"{model}.gguf", companions.TOWER)
    assert found == (expected and f"{expected}.gguf")


def test_a_repos_tower_comes_with_the_first_image_and_goes_with_its_last_model(hub, tmp_path):
    output("convert", seeing.save("mistral3", tmp_path / "a"), tmp_path / "m.gguf")
    model, tower = ((tmp_path / name).read_bytes() for name in ("m.gguf", "mmproj-m.gguf"))
    hub.repos["me/m"] = {
        "m-Q8_0.gguf": model,
        "m-F16.gguf": model + bytes(32),
        "mmproj-F16.gguf": tower,
    }
    expected = seeing.first_logits(nopal.load(tmp_path / "m.gguf"), ASKED)
    with nopal.load("me/m:Q8_0") as loaded:
        loaded.chat(seeing.asking(), max_tokens=1)
        assert hub.downloads() == ["m-Q8_0.gguf"]
        assert (seeing.first_logits(loaded, ASKED) == expected).all()
    sources.pull("me/m:F16")
    output("rm", "me/m:Q8_0")
    hub.status = 500
    with nopal.load("me/m:F16") as loaded:
        assert (seeing.first_logits(loaded, ASKED) == expected).all()
    output("rm", "me/m:F16")
    assert stored() == []


@pytest.mark.parametrize("on_hub", [False, True])
def test_a_checkpoints_tower_is_converted_for_the_first_image(hub, tmp_path, on_hub):
    name = folder = seeing.save("idefics3", tmp_path / "a")
    if on_hub:
        hub.publish(name := "me/m", folder)
    with nopal.load(name) as model:
        assert len(stored()) == 1
        hub.status = 500
        assert model.chat(ASKED, max_tokens=1).stats.prompt_tokens > 80
    assert len(stored()) == 2
    output("rm", name)
    assert stored() == []


@pytest.mark.parametrize(("architecture", "fetched"), [("qwen35", True), ("llama", False)])
def test_a_head_is_fetched_with_a_model_whose_plugin_has_heads(
    hub, tmp_path, architecture, fetched
):
    model = tiny_model(architecture).write(tmp_path / "m.gguf").read_bytes()
    heads = {f"MTP/mtp-m-{kind}.gguf": kind.encode() for kind in ("BF16", "Q8_0")}
    hub.repos["me/m"] = {"m-Q4_0.gguf": model, **heads}
    found = sources.draft_head(sources.resolve("me/m"))
    assert (found and found.read_bytes()) == (b"Q8_0" if fetched else None)
    assert len(hub.downloads()) == 1 + fetched
