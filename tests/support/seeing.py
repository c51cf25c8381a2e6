"""Tiny random models that see, built by transformers, with its own processors' prompts."""

import base64
import copy
import functools
import io
import json

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer

from hf_folders import byte_bpe_json, write_json
from tiny_transformers import DECODERS, EXPERTS, GEMMA4, SIZES

TOWER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
QWEN = {"hidden_size": 64, "intermediate_size": 96, "depth": 3, "num_heads": 2, "patch_size": 16}
QWEN |= {"out_hidden_size": 64, "num_position_embeddings": 36}
QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
QWEN_IDS = {"image_token_id": 340, "vision_start_token_id": 341, "vision_end_token_id": 342}
QWEN_IDS |= {"video_token_id": 343}
QWEN_PIXELS = {"patch_size": 16, "size": {"shortest_edge": 4096, "longest_edge": 65536}}
QWEN_PIXELS |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
QWEN_MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
GEMMA4_TOKENS = ["<|image|>", "<|image>", "<image|>"]
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 256}

# The config, the control tokens from id 340 on, the marker, and the image processor.
MODELS = {
    "idefics3": (
        {
            "text_config": SIZES | {"model_type": "llama"},
            "vision_config": TOWER | {"image_size": 64, "patch_size": 8},
            "scale_factor": 2,
            "image_token_id": 340,
        },
        ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *TILES],
        "<image>",
        ("Idefics3", {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}),
    ),
    "gemma3": (
        {
            "text_config": SIZES | DECODERS["gemma3_text"],
            "vision_config": TOWER
            | {"image_size": 168, "patch_size": 14, "vision_use_head": False},
            "mm_tokens_per_image": 9,
            "image_token_index": 340,
        },
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "<start_of_image>",
        ("Gemma3", {"size": {"height": 168, "width": 168}}),
    ),
    "gemma4": (
        {
            "text_config": SIZES | DECODERS["gemma4_text"] | {"pad_token_id": 0},
            "vision_config": GEMMA4_TOWER | {"use_clipped_linears": True},
            "image_token_id": 340,
        },
        GEMMA4_TOKENS,
        "<|image|>",
        ("Gemma4", {}),
    ),
    "gemma4 both ways": (
        {
            "text_config": SIZES
            | GEMMA4
            | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
            "vision_config": GEMMA4_TOWER | {"standardize": True},
            "image_token_id": 340,
        },
        GEMMA4_TOKENS,
        "<|image|>",
        ("Gemma4", {}),
    ),
    "qwen3_vl": (
        {
            "text_config": SIZES
            | {
                "head_dim": 32,
                "rope_parameters": {"rope_theta": 300.0, "mrope_section": [6, 5, 5]},
            },
            "vision_config": QWEN | {"deepstack_visual_indexes": [0, 2]},
            **QWEN_IDS,
        },
        QWEN_TOKENS,
        QWEN_MARKER,
        ("Qwen2VL", QWEN_PIXELS),
    ),
    "qwen3_vl_moe": (
        {
            "text_config": SIZES
            | EXPERTS
            | {
                "head_dim": 32,
                "moe_intermediate_size": 96,
                "rope_parameters": {"rope_theta": 300.0, "mrope_section": [6, 5, 5]},
            },
            "vision_config": QWEN | {"deepstack_visual_indexes": [1]},
            **QWEN_IDS,
        },
        QWEN_TOKENS,
        QWEN_MARKER,
        ("Qwen2VL", QWEN_PIXELS),
    ),
    "qwen3_5": (
        {"text_config": SIZES | DECODERS["qwen3_5_text"], "vision_config": QWEN, **QWEN_IDS},
        QWEN_TOKENS,
        QWEN_MARKER,
        ("Qwen2VL", QWEN_PIXELS),
    ),
    "mistral3": (
        {
            "text_config": SIZES | DECODERS["ministral3"] | {"model_type": "ministral3"},
            "vision_config": TOWER
            | {"model_type": "pixtral", "image_size": 140, "patch_size": 14, "hidden_act": "silu"},
            "image_token_index": 340,
        },
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "[IMG]",
        ("Pixtral", {"size": {"longest_edge": 140}, "patch_size": 14}),
    ),
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ 'MARKER' if p.type == 'image' else p.text }}{% endfor %}"
    "{% endif %}<|turn|>{% endfor %}assistant:"
)


def picture(width, height, seed=0):
    """Blotches, since noise would look alike after any resizing."""
    small = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(small).resize((width, height), Image.Resampling.BICUBIC)


def asking(*images, text="what is it?"):
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


@functools.cache
def build(name):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    settings = copy.deepcopy(MODELS[name][0])
    settings["text_config"]["max_position_embeddings"] = 1024
    config = transformers.AutoConfig.for_model(name.split()[0], **settings)
    kind = transformers.AutoModelForImageTextToText
    model = kind.from_config(config, attn_implementation="eager").eval()
    torch.manual_seed(0)
    with torch.no_grad():
        for key, values in model.state_dict().items():
            if key.endswith(("_min", "_max")):
                values.fill_(2.5 if key.endswith("_max") else -2.5)
            elif values.is_floating_point():
                centre = values.mean() if values.ndim == 1 and "A_log" not in key else 0
                spread = 32 if "patch" in key and "position" not in key else 8
                values.copy_(
                    (torch.randn_like(values) / spread + centre + ("std_scale" in key)).half()
                )
            if name.startswith("gemma4") and "q_norm" in key:  # its scores have no other scale
                values /= 4
    return model


def image_processor(name):
    kind, settings = MODELS[name][3]
    return getattr(pytest.importorskip("transformers"), f"{kind}ImageProcessorPil")(**settings)


def save(name, folder):
    _, tokens, marker, _ = MODELS[name]
    build(name).save_pretrained(folder)
    write_json(
        folder / "preprocessor_config.json", json.loads(image_processor(name).to_json_string())
    )
    tokenizer = Tokenizer.from_str(byte_bpe_json())
    tokenizer.add_special_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = TEMPLATE.replace("MARKER", marker)
    settings = {"bos_token": "<|begin|>", "eos_token": "<|stop|>", "chat_template": template}
    write_json(folder / "tokenizer_config.json", settings)
    return folder


def first_logits(model, messages, **options):
    rows = []
    model.chat(
        messages,
        max_tokens=1,
        logits_processor=lambda _, row: rows.append(row.copy()) or row,
        **options,
    )
    return rows[0]


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(encoded(image)).decode()}"
