"""Tiny Hugging Face folders with random weights, made without torch."""

import functools
import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from nopal.files import ModelFile
from nopal.graph.interpreter import interpret
from nopal.hooks.manager import hooks_for
from nopal.hooks.network import build_network

CORPUS = [
    "the cactus grows in the desert, and the rain in 2024 didn't come",
    "el nopal crece en el desierto; ¿cuántas tunas hay? 1234 años",
    "кактус растёт в пустыне, 仙人掌生长在沙漠里, الصبار ينمو 🌵",
    "def grow(plant):\n    return plant.height + 17  # It's  TALL\n\n",
]
SPECIALS = ["<|begin|>", "<|stop|>", "<|turn|>"]
CONFIG = {
    "model_type": "llama",
    "vocab_size": 352,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
TEMPLATE = "{% for m in messages %}\n«{{ m.role }}» {{ m.content }}<|turn|>\n{% endfor %}"


@functools.cache
def byte_bpe_json():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=340,
        special_tokens=SPECIALS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer.to_str()


def write_json(path, value):
    path.write_text(json.dumps(value, ensure_ascii=False, indent=1), "utf-8")


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text("utf-8")) | changes)


def write_tokenizer(folder):
    (folder / "tokenizer.json").write_text(byte_bpe_json(), "utf-8")
    settings = {"bos_token": "<|begin|>", "eos_token": "<|stop|>", "chat_template": TEMPLATE}
    write_json(folder / "tokenizer_config.json", settings)


def write_pooling(folder, pooling, length, more=()):
    """The files that sentence-transformers adds to a model."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | {kind: f"2_{kind}" for kind in more}
    modules = [{"type": f"sentence_transformers.models.{k}", "path": v} for k, v in paths.items()]
    write_json(folder / "modules.json", modules)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": length})
    (folder / "1_Pooling").mkdir()
    write_json(folder / "1_Pooling" / "config.json", pooling)


def random_weights(seed=0, **changes):
    config = CONFIG | changes
    hidden, ffn, vocab = (config[k] for k in ("hidden_size", "intermediate_size", "vocab_size"))
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {
        "model.embed_tokens": (vocab, hidden),
        "model.norm": (hidden,),
        "lm_head": (vocab, hidden),
    }
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (ffn, hidden),
        "mlp.up_proj": (ffn, hidden),
        "mlp.down_proj": (hidden, ffn),
    }
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(seed)
    return {
        f"{name}.weight": random.standard_normal(shape, np.float32) / 8 + (len(shape) == 1)
        for name, shape in shapes.items()
    }


def write_folder(folder, weights=None, shards=1, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    weights = random_weights(**changes) if weights is None else weights
    write_json(folder / "config.json", CONFIG | changes)
    write_tokenizer(folder)
    if shards == 1:
        save_file(weights, folder / "model.safetensors")
        return folder
    homes = {
        name: f"model-{n % shards + 1:05}-of-{shards:05}.safetensors"
        for n, name in enumerate(weights)
    }
    for shard in set(homes.values()):
        save_file({k: v for k, v in weights.items() if homes[k] == shard}, folder / shard)
    write_json(folder / "model.safetensors.index.json", {"weight_map": homes})
    return folder


def gguf_logits(path, ids, arch=None):
    with ModelFile(path) as file:
        return interpret([build_network(file, hooks_for(file, arch)).logits], ids)[0]


def gguf_contents(path):
    """The metadata and the dequantized tensors."""
    with ModelFile(path) as file:
        metadata = {
            key: value.tolist() if isinstance(value, np.ndarray) else value
            for key, value in file.metadata.items()
        }
        return metadata, {name: tensor.array() for name, tensor in file.tensors.items()}
