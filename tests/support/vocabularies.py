"""GGUF files that hold only a tokenizer, for the tests of text."""

import base64
import functools
import json
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

from gguf import TokenType

from nopal.convert.folder import read_json
from nopal.convert.vocabulary import tokenizer_metadata
from nopal.files import ModelFile
from nopal.hooks.manager import Hooks, claimant
from nopal.runtime.transcript import Transcript
from nopal.testing import tiny_model
from nopal.text.reader import Reader

MISTRAL_FILES = {
    "v1": "tokenizer.model.v1",
    "v3": "mistral_instruct_tokenizer_240323.model.v3",
    "tekken": "tekken_240718.json",
}
LLAMA3_MARKERS = [
    *("<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|python_tag|>"),
]
PHI_MARKERS = ["<|endoftext|>", "<|assistant|>", "<|system|>", "<|end|>", "<|user|>"]
_HIDDEN = [*range(33), *range(127, 161), 173]
_ALPHABET = [chr(256 + _HIDDEN.index(b)) if b in _HIDDEN else chr(b) for b in range(256)]


def write(path, keys, architecture="llama", template=None):
    """`keys` are those under `tokenizer.ggml.`; None leaves one out."""
    model = tiny_model(architecture, layers=1)
    model.tensors.clear()
    model.metadata = {"general.architecture": architecture}
    model.metadata |= {f"tokenizer.ggml.{k}": v for k, v in keys.items() if v is not None}
    if template is not None:
        model.metadata["tokenizer.chat_template"] = template
    return model.write(path)


def convert_tokenizer(folder, size, destination=None, pre=None):
    """A file with the tokenizer that converting a checkpoint's folder would give it."""
    folder = Path(folder)
    checkpoint = SimpleNamespace(folder=folder, config=read_json(folder / "config.json"))
    keys = {"general.architecture": "none"} | tokenizer_metadata(checkpoint, size, pre)
    model = tiny_model("llama", layers=1)
    model.tensors.clear()
    model.metadata = {key: value for key, value in keys.items() if value is not None}
    return model.write((destination or folder) / "tokenizer.gguf")


def load(path, overrides=None):
    """The tokenizer and the chat template that the plugins give the file."""
    with ModelFile(path, overrides) as file:
        hooks = Hooks(claimant(file))
        tokenizer = hooks.call("tokenizer", file=file)
        template = hooks.call("chat_template", file=file, tokenizer=tokenizer)
        return tokenizer, template._speaking(hooks.dialects(template._source, tokenizer))


def calls_in(tokenizer, template, ids, *names):
    """The calls that a reply of these ids makes."""
    functions, transcript = {name: {} for name in names}, Transcript(tokenizer, ())
    reader = Reader(
        tokenizer,
        thoughts=template.dialect.thoughts,
        syntaxes=template.call_syntaxes,
        functions=functions,
    )
    for id in ids:
        reader.push(id)
    reader.finish(whole=True)
    transcript.add(reader.events)
    return [(call.name, call.arguments) for call in transcript.calls]


def shown(tokenizer, ids):
    """The prompt as text, with each control token in ⟦brackets⟧."""
    return b"".join(
        f"⟦{tokenizer.token(id)}⟧".encode() if tokenizer.is_control(id) else tokenizer.piece(id)
        for id in ids
    ).decode()


def tiny_spm(*control, **changes):
    metadata = tiny_model("llama", layers=1, control_tokens=control).metadata
    keys = {k.rpartition(".")[2]: v for k, v in metadata.items() if k.startswith("tokenizer.")}
    return keys | changes


def tiny_bpe(*control, **changes):
    """Ids 0 to 255 are the bytes. The first control token is BOS and the second EOS."""
    control = control or ("<|bos|>", "<|eos|>")
    merges = ["H i", "Ġ a", "Ċ Ċ", "1 2", "12 3", "123 4", "Ġ Ġ", "a B", "a '", "Ã ©"]
    words = [*_ALPHABET, *(merge.replace(" ", "") for merge in merges), "whole"]
    return {
        "model": "gpt2",
        "pre": "llama-bpe",
        "tokens": [*words, *control],
        "token_type": [1] * len(words) + [3] * len(control),
        "merges": merges,
        "bos_token_id": len(words),
        "eos_token_id": len(words) + 1,
    } | changes


def tiny_word_pieces(**changes):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "▁play", "ing", "▁cafe", "▁Café", "▁,", "▁a", "a"]
    return {"model": "bert", "tokens": words, "token_type": [3] * 4 + [1] * 7} | changes


def mistral_path(version):
    return str(files("mistral_common") / "data" / MISTRAL_FILES[version])


@functools.cache
def mistral_reference(version):
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    return MistralTokenizer.from_file(mistral_path(version))


def mistral_keys(version):
    """The vocabulary that mistral-common ships, as a converter would store it."""
    ids = {"bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0}
    return ids | (_tekken() if version == "tekken" else _sentencepiece(mistral_path(version)))


def _sentencepiece(path):
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(path)
    ids = range(model.vocab_size())

    def kind(id):
        if model.is_unknown(id):
            return TokenType.UNKNOWN
        if model.is_control(id):
            return TokenType.CONTROL
        if model.id_to_piece(id).startswith("[REFERENCE_DOC_"):
            return TokenType.USER_DEFINED
        return TokenType.BYTE if model.is_byte(id) else TokenType.NORMAL

    return {
        "model": "llama",
        "tokens": [model.id_to_piece(id) for id in ids],
        "scores": [model.get_score(id) for id in ids],
        "token_type": [int(kind(id)) for id in ids],
    }


def _tekken():
    reference = mistral_reference("tekken").instruct_tokenizer.tokenizer
    control = [reference.id_to_piece(id) for id in range(reference.num_special_tokens)]
    listed = json.loads((files("mistral_common") / "data" / MISTRAL_FILES["tekken"]).read_bytes())
    words = [
        "".join(_ALPHABET[byte] for byte in base64.b64decode(entry["token_bytes"]))
        for entry in listed["vocab"][: reference.n_words - len(control)]
    ]
    rank = {word: index for index, word in enumerate(words)}
    merges = []
    for word in words:
        splits = [(word[:cut], word[cut:]) for cut in range(1, len(word))]
        pairs = sorted((rank[a], rank[b]) for a, b in splits if a in rank and b in rank)
        merges += (f"{words[a]} {words[b]}" for a, b in pairs)
    return {
        "model": "gpt2",
        "pre": "tekken",
        "tokens": control + words,
        "token_type": [3] * len(control) + [1] * len(words),
        "merges": merges,
    }
