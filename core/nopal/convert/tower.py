"""Convert a checkpoint's image tower to an mmproj."""

from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_VERSION, LlamaFileType
from gguf import GGMLQuantizationType as Type

from nopal.convert import atomic
from nopal.convert.folder import PREPROCESSORS, Progress, read_json
from nopal.convert.plan import checkpoint_weights, converter_for, recipes
from nopal.convert.writer import Pending, write_gguf
from nopal.engine.system import default_threads
from nopal.hooks.conversion import Checkpoint, Conversion
from nopal.hooks.manager import Hooks
from nopal.hooks.registry import Plugin


def tower_conversion(
    folder: Path, arch: object = None
) -> tuple[Checkpoint, Plugin, Conversion] | None:
    """Only the settings are read. The hook is given the tower's, over the preprocessor's."""
    whole, plugin, _ = converter_for(folder, arch)
    if not (own := whole.get("vision_config", dict, None)):
        return None
    old, new = (read_json(folder / name) for name in PREPROCESSORS)
    settings = old | (
        new["image_processor"] if isinstance(new.get("image_processor"), dict) else {}
    )
    config = read_json(folder / "config.json")
    outer = {"model_type": whole.model_type, "text_size": whole.get("hidden_size", int)}
    checkpoint = Checkpoint(folder, settings | config | own | outer)
    conversion = Hooks(plugin).call("convert_tower", checkpoint=checkpoint)
    return conversion and (
        replace(checkpoint, config=conversion.config or checkpoint.config),
        plugin,
        conversion,
    )


def convert_tower(
    folder: Path,
    output: Path,
    *,
    force: bool = False,
    arch: object = None,
    progress: Progress | None = None,
) -> bool:
    """Write it in F16, since towers lose much by rounding. Return whether there was one."""
    if (found := tower_conversion(folder, arch)) is None:
        return False
    checkpoint, plugin, conversion = found
    steps = recipes(checkpoint_weights(folder), checkpoint, conversion, plugin, tower=True)
    if not steps:  # a fine-tune may keep the settings and drop the weights
        return False
    tensors = [
        Pending(name, step.shape, _type(name, step.shape), step.chunks)
        for name, step in steps.items()
    ]
    total, done = sum(prod(step.shape) for step in steps.values()), 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress is not None:
            progress("Converting the image tower to F16", 2 * done, 2 * total)

    with atomic.writing(output, replace=force) as file:
        write_gguf(file, _metadata(checkpoint, conversion), tensors, 0, advance, default_threads())
    return True


def _type(name: str, shape: tuple[int, ...]) -> Type:
    return Type.F16 if len(shape) == 2 and "position_embd" not in name else Type.F32


def _metadata(checkpoint: Checkpoint, conversion: Conversion) -> dict[str, Any]:
    get = checkpoint.get
    own = {
        "projection_dim": get("text_size", int),
        "image_size": get("image_size", int),
        "patch_size": get("patch_size", int),
        "embedding_length": get("hidden_size", int),
        "feed_forward_length": get("intermediate_size", int),
        "block_count": checkpoint.layers,
        "attention.head_count": get("num_attention_heads", int),
        "attention.layer_norm_epsilon": get("layer_norm_eps", float),
        "image_mean": [float(mean) for mean in get("image_mean", list)],
        "image_std": [float(spread) for spread in get("image_std", list)],
    }
    keys = {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "general.file_type": int(LlamaFileType.MOSTLY_F16),
        "general.quantization_version": GGML_QUANT_VERSION,
        "clip.has_vision_encoder": True,
        "clip.projector_type": conversion.architecture,
        **{f"clip.vision.{key}": value for key, value in own.items()},
        **conversion.metadata,
    }
    return {key: value for key, value in keys.items() if value is not None}
