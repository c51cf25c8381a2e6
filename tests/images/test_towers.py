"""Each tower against transformers, from the pixels to the logits."""

import re
import shutil
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import nopal
import seeing
from nopal.convert.pipeline import convert_folder
from nopal.engine.sequence import Scope
from nopal.engine.spans import described
from nopal.files import ModelFile
from nopal.graph.interpreter import Extra, interpret
from nopal.plugin import Tile, Tower, Vision, hookimpl, ops
from nopal.runtime.vision import PromptImages
from seeing import asking, first_logits, picture
from tiny_transformers import error

IMAGE = 340


def prompt_of(model, messages):
    images = PromptImages(model._sight, model.tokenizer)
    return images.resolve(model._prompter.chat_tokens(messages, images=images))


def transformers_logits(name, ids, spans, pictures):
    """Its own processor cuts the pictures, and it refuses ids that have too few places for them."""
    import torch

    ids = torch.tensor([ids])
    for span in spans:
        ids[0, span.start : span.stop] = IMAGE
    unit = {"patch_size": 28} if name == "mistral3" else {}
    inputs = dict(seeing.image_processor(name)([pictures], return_tensors="pt", **unit))
    for unused in ("num_crops", "num_soft_tokens_per_image", "rows", "cols"):
        inputs.pop(unused, None)
    if name not in ("idefics3", "mistral3"):
        inputs["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = (
            ids == IMAGE
        ).long()
    with torch.no_grad():
        return seeing.build(name)(input_ids=ids, **inputs).logits[0, -1].numpy()


@pytest.mark.parametrize("sizes", [[(150, 90)], [(41, 333), (400, 380)]], ids=["one", "two"])
@pytest.mark.parametrize("name", seeing.MODELS)
def test_logits_match_transformers(converted, name, sizes):
    pictures = [picture(*size, seed) for seed, size in enumerate(sizes)]
    with nopal.load(converted(name)) as model:
        expected = transformers_logits(name, *prompt_of(model, asking(*pictures)), pictures)
        assert error(first_logits(model, asking(*pictures)), expected) < 5e-3
        others = [picture(*size, 9) for size in sizes]
        assert error(first_logits(model, asking(*others)), expected) > 2e-2


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl", "mistral3"])
def test_the_interpreter_gives_the_same(isa, converted, name):
    path = converted(name)
    with nopal.load(path) as model, ModelFile(path.with_name("mmproj-model.gguf")) as file:
        messages = asking(picture(100, 70))
        found, (ids, spans) = first_logits(model, messages), prompt_of(model, messages)
        scheduler, hooks = model._engine.scheduler, model._base.hooks
        scheduler.call(lambda: scheduler.towers.advance(spans[0].patches, Scope(), 99))
        rows, axes = spans[0].patches.cut()
        extras = [Extra(row, place, 0) for row, place in zip(rows, axes, strict=True)]
        tower = hooks.tower(Vision(file, hooks.call), model._base.file)
        (seen,) = interpret([tower.rows], [0] * len(rows), extras)
        assert error(spans[0].patches.rows, seen) < 2e-3
        tokens = described(spans, 0, len(ids))
        given = {s.start + n: seen[s.first + n] for s in spans for n in range(s.stop - s.start)}
        extras = [Extra(given.get(at), t["axes"], t["last"]) for at, t in enumerate(tokens)]
        assert error(found, interpret([model._engine.network.logits], ids, extras)[0][-1]) < 3e-3


@pytest.mark.parametrize(
    "name", ["idefics3", "gemma3", "gemma4", "qwen3_vl", "qwen3_5", "mistral3"]
)
def test_llama_cpp_opens_the_tower(converted, name):
    llama_cpp, mtmd = pytest.importorskip("llama_cpp"), pytest.importorskip("llama_cpp.mtmd_cpp")
    model = llama_cpp.Llama(str(converted(name)), n_ctx=64, n_threads=1, verbose=False)
    settings = mtmd.mtmd_context_params_default()
    settings.warmup = False
    path = converted(name).with_name("mmproj-model.gguf")
    tower = mtmd.mtmd_init_from_file(bytes(path), model.model, settings)
    assert tower and mtmd.mtmd_support_vision(tower)
    mtmd.mtmd_free(tower)
    model.close()


@pytest.mark.parametrize("name", ["idefics3", "gemma4", "qwen3_5", "mistral3"])
@pytest.mark.parametrize("size", [(900, 700), (20, 2000), (1, 1)])
def test_image_tokens_bounds_an_image_of_any_shape(converted, name, size):
    with nopal.load(converted(name), image_tokens=20) as model:
        _, spans = prompt_of(model, asking(picture(*size)))
        assert 0 < sum(span.stop - span.start for span in spans) <= 20


def test_experts_that_a_checkpoint_holds_transposed_convert_alike(converted, tmp_path):
    path = converted("qwen3_vl_moe")
    folder = shutil.copytree(path.parent, tmp_path / path.parent.name)
    weights = load_file(folder / "model.safetensors")
    turned = {k: v.swapaxes(1, 2).copy() for k, v in weights.items() if ".experts." in k}
    save_file(weights | turned, folder / "model.safetensors")
    again = convert_folder(folder, tmp_path / "again.gguf", "F16", pre_tokenizer="gpt-2").path
    assert turned and again.read_bytes() == path.read_bytes()


def test_another_models_tower_is_refused(converted, tmp_path):
    def refusal(model, tower):
        with pytest.raises(nopal.ModelError) as caught:
            nopal.load(converted(model), mmproj=converted(tower).with_name("mmproj-model.gguf"))
        return str(caught.value)

    assert "may be another model's" in refusal("gemma3", "gemma4")
    assert "may be another model's" in refusal("mistral3", "idefics3")
    assert "belongs to another model" in refusal("qwen3_5", "qwen3_vl")
    with pytest.raises(nopal.ModelError, match="is not an mmproj"):
        nopal.load(converted("gemma3"), mmproj=converted("gemma3"))
    alone = nopal.load(shutil.copy(converted("gemma3"), tmp_path))
    with pytest.raises(nopal.InputError, match=r"content\[0\] is an image, but .* takes only text"):
        alone.chat(asking(picture(9, 9)))


class Averaging:
    """An outside tower, on the file of another: the mean colour of each 2 by 2 patches."""

    def __init__(self, finish=lambda vision, x: ops.merge(x, 4), side=32):
        self.finish, self.side = finish, side

    @hookimpl
    def tower(self, vision):
        for name in vision.file.tensors:
            vision.ignore(name, "")
        rows = ops.repeat(ops.total(self.finish(vision, vision.pixels)), 64)
        return Tower(
            rows, "<image>", lambda image, most: ["(", Tile(image.resize((self.side,) * 2)), ")"]
        )


def test_an_outside_plugin_adds_a_tower(converted):
    model = nopal.load(converted("idefics3"), plugins=[Averaging()])
    ids, (span,) = prompt_of(model, asking(picture(50, 50)))
    assert model.tokenizer.decode([ids[span.start - 1], ids[span.stop]]) == "()"
    assert span.stop - span.start == 4
    white, black = (
        first_logits(model, asking(picture(9, 9).point(lambda _, v=v: v))) for v in (255, 0)
    )
    assert not np.allclose(white, black)


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        (Averaging(lambda v, x: ops.merge(x, 3)), "one square number"),
        (Averaging(lambda v, x: ops.merge(ops.merge(x, 4), 4)), "merge after a merge"),
        (Averaging(lambda v, x: ops.add(ops.merge(x, 4), v.row)), "one that is not merged"),
        (Averaging(lambda v, x: ops.conv(x, [1, 1])), "only op across patches"),
        (Averaging(side=24), "not RGB in whole merged patches"),
    ],
)
def test_a_mistake_in_a_tower_is_named(converted, plugin, message):
    with pytest.raises(nopal.NopalError, match=message):
        nopal.load(converted("idefics3"), plugins=[plugin]).chat(asking(picture(9, 9)))


def test_the_tower_in_the_docs_runs(converted):
    page = (Path(__file__).parents[2] / "docs" / "images.md").read_text("utf-8")
    code = re.findall(r"(?s)```python\n(.*?)```", page)[-1]
    code = code.replace('"cholla"', '"idefics3"').replace('"mm.0"', '"mm.model.fc"')
    code = code.replace(
        "    x = vision.patches()\n", "    x = vision.patches()\n    spare(vision)\n"
    )
    example = ModuleType("example")
    example.spare = lambda vision: [
        vision.ignore(name, part)
        for name in ("v.position_embd", "v.post_ln")
        for part in ("weight", "bias")
    ]
    exec(code, vars(example))
    model = nopal.load(converted("idefics3"), plugins=[example])
    assert len(prompt_of(model, asking(picture(50, 50)))[1]) == 1
    assert np.isfinite(first_logits(model, asking(picture(50, 50)))).all()
