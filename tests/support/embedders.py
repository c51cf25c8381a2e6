"""Tiny random embedders and rerankers, saved by sentence-transformers, which is their reference."""

import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import nopal
from nopal.convert.pipeline import convert_folder
from tiny_transformers import build

QUERY = "When is the tide high?"
TEXTS = [
    "The tide is high at six, and the ferry leaves the harbour soon after that.",
    "Coffee",
    "Who asked {query} or {document}? " * 2,
    "A cactus needs little water, and much light.",
]
BERT = {"num_key_value_heads": 4}
MODERN = BERT | {"num_hidden_layers": 4, "local_attention": 8, "cls_token_id": 0, "sep_token_id": 1}
GEMMA = {"num_hidden_layers": 6, "head_dim": 32, "sliding_window": 8}
SETTINGS = {
    "bert": BERT,
    "modernbert": MODERN,
    "modernbert unusual": MODERN
    | {
        "global_attn_every_n_layers": 2,
        "global_rope_theta": 50.0,
        "local_rope_theta": 7.0,
        "hidden_activation": "silu",
        "classifier_pooling": "mean",
        "classifier_activation": "silu",
        **dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True),
    },
    "gemma3_text": GEMMA | {"use_bidirectional_attention": True},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "qwen3 untied": {"head_dim": 32},
}
ASK = (
    "{% for m in messages %}<|start|>{{ m.role }}: {{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>Yes or no?{% endif %}"
)


def checkpoint(folder, name, head="AutoModel", **settings):
    transformers = pytest.importorskip("transformers")
    build(name, SETTINGS[name] | settings, head).save_pretrained(folder)
    special = ["<|start|>", "<|end|>", "<|pad|>", "[UNK]"]
    if name == "bert":
        tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(vocab_size=80, special_tokens=special)
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=330, special_tokens=special, initial_alphabet=alphabet
        )
    tokenizer.train_from_iterator([QUERY, *TEXTS], trainer)
    if head != "AutoModelForCausalLM":
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<|start|> $A <|end|>",
            pair="<|start|> $A <|end|> $B:1 <|end|>:1",
            special_tokens=[("<|start|>", 0), ("<|end|>", 1)],
        )
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (name == "bert")]
    names = dict(zip(("cls_token", "sep_token", "pad_token", "unk_token"), special, strict=True))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_input_names=inputs, chat_template=None, **names
    ).save_pretrained(folder)
    return folder


def embedder(folder, name, pooling="mean", dense=(), include_prompt=True, **options):
    """`dense` lists each layer's width, and whether it has a bias and tanh."""
    library, torch = pytest.importorskip("sentence_transformers"), pytest.importorskip("torch")
    parts = library.sentence_transformer.modules
    modules = [
        parts.Transformer(str(checkpoint(folder / "base", name))),
        parts.Pooling(width := 64, pooling, include_prompt=include_prompt),
    ]
    for rows, squeezed in dense:
        modules.append(parts.Dense(width, rows, squeezed, torch.nn.Tanh() if squeezed else None))
        width = rows
    reference = library.SentenceTransformer(modules=modules, device="cpu", **options)
    reference.save(str(folder / "saved"), create_model_card=False)
    return reference, converted(folder / "saved")


def reranker(folder, name):
    library = pytest.importorskip("sentence_transformers")
    if name.startswith("qwen3"):
        parts = library.cross_encoder.modules
        (
            checkpoint(folder / "base", name, "AutoModelForCausalLM") / "chat_template.jinja"
        ).write_text(ASK)
        decoder = parts.Transformer(
            str(folder / "base"),
            transformer_task="text-generation",
            processing_kwargs={"chat_template": {"add_generation_prompt": True}},
        )
        prompt = {"prompts": {"query": "Judge it."}, "default_prompt_name": "query"}
        reference = library.CrossEncoder(modules=[decoder, parts.LogitScore(70, 9)], **prompt)
    else:
        checkpoint(folder / "base", name, "AutoModelForSequenceClassification", num_labels=1)
        reference = library.CrossEncoder(str(folder / "base"), device="cpu")
    reference.save(str(folder / "saved"), create_model_card=False)
    return reference, converted(folder / "saved")


def converted(folder):
    convert_folder(folder, path := folder.with_suffix(".gguf"), "F16", threads=1, force=True)
    return nopal.load(path, threads=1)


def log_odds(scores):
    return np.log(scores) - np.log1p(-scores)
