"""What a WordPiece or Unigram vocabulary does to text before it cuts it."""

import numpy as np

from nopal.errors import ModelError
from nopal.files import ModelFile

_BLOCK = 256  # units of the trie, among which a byte picks the next


class Normalization:
    def __init__(self, file: ModelFile) -> None:
        def flag(key: str, default: bool) -> bool:
            return file.get(f"tokenizer.ggml.{key}", bool, default)

        self.lowercase = flag("normalizer.lowercase", True)
        self.strip_accents = flag("normalizer.strip_accents", self.lowercase)
        self.split_ideographs = flag("normalizer.split_ideographs", True)
        self.squeeze_spaces = flag("remove_extra_whitespaces", False)
        key = "tokenizer.ggml.precompiled_charsmap"
        self.character_map = file.get(key, np.ndarray, np.zeros(0)).astype(np.uint8).tobytes()
        if self.character_map and not _is_sound(self.character_map):
            raise ModelError(f"{file.path}: {key} is damaged")


def _is_sound(data: bytes) -> bool:
    """Whether no lookup leaves SentencePiece's character map; the library would panic.

    The map is a length, a double-array trie of that many bytes, and the replacements as text.
    """
    size = int.from_bytes(data[:4], "little")
    if not size or size % (4 * _BLOCK) or 4 + size >= len(data):
        return False
    units, texts = np.frombuffer(data, "<u4", size // 4, 4), data[4 + size :]
    is_node = units >> 31 == 0
    children = np.arange(len(units)) ^ (units >> 10 << ((units & 0x200) >> 6))
    if not is_node[0] or (children[is_node] >= len(units)).any():
        return False
    starts = units[children[is_node & (units & 0x100 != 0)]] & 0x7FFFFFFF
    if (starts >= len(texts)).any() or texts.decode(errors="replace").encode() != texts:
        return False
    return bool((np.frombuffer(texts, np.uint8)[starts] & 0xC0 != 0x80).all())
