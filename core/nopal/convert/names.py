"""From a checkpoint's tensor names to GGUF's."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from nopal.hooks.conversion import Conversion, Part, Target

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
NAMES: Mapping[str, Target] = {
    "model.embed_tokens": "token_embd",
    "model.layers.{layer}.input_layernorm": "blk.{layer}.attn_norm",
    "model.layers.{layer}.self_attn.q_proj": "blk.{layer}.attn_q",
    "model.layers.{layer}.self_attn.k_proj": "blk.{layer}.attn_k",
    "model.layers.{layer}.self_attn.v_proj": "blk.{layer}.attn_v",
    "model.layers.{layer}.self_attn.o_proj": "blk.{layer}.attn_output",
    "model.layers.{layer}.self_attn.rotary_emb": None,  # old checkpoints stored the frequencies
    "model.layers.{layer}.post_attention_layernorm": "blk.{layer}.ffn_norm",
    "model.layers.{layer}.mlp.gate_proj": "blk.{layer}.ffn_gate",
    "model.layers.{layer}.mlp.up_proj": "blk.{layer}.ffn_up",
    "model.layers.{layer}.mlp.down_proj": "blk.{layer}.ffn_down",
    "model.rotary_emb": None,
    "model.norm": "output_norm",
    "lm_head": "output",
}
_TEXT_TOWER = "language_model."
Place = tuple[str, int] | None  # "expert" or "shard", and which; None for a whole tensor


class Renamer:
    """`present` is every tensor name of the checkpoint."""

    def __init__(
        self, conversion: Conversion, present: Collection[str], tower: bool = False
    ) -> None:
        self._names, self._tower = {**({} if tower else NAMES), **conversion.names}, tower
        self._ignored = conversion.ignored
        self._has_towers = any(_TEXT_TOWER in name for name in present)

    def parts(self, name: str) -> tuple[list[Part], Place] | None:
        """The tensors that this one goes into, and its place in them. None if unknown."""
        if any(fnmatchcase(name, pattern) for pattern in self._ignored):
            return [], None
        if found := self._lookup(name) or self._lookup(name.replace(_TEXT_TOWER, "")):
            return found
        # What stands beside a language model sees or hears, and goes to another file.
        elsewhere = self._tower or (self._has_towers and _TEXT_TOWER not in name)
        return ([], None) if elsewhere else None

    def _lookup(self, name: str) -> tuple[list[Part], Place] | None:
        layer, expert, *_ = [*re.findall(r"(?<=\.)\d+(?=\.)", name), "", ""]
        plain = name.replace(f".{layer}.", ".{layer}.", 1)
        stacked = plain.replace(f".{expert}.", ".{expert}.", 1)
        places: dict[str, Place] = {stacked: ("expert", int(expert or 0)), plain: None, name: None}
        if shard := re.search(r"(?<=_)\d+(?=\.\w+$)", plain):
            places[f"{plain[: shard.start()]}{{shard}}{plain[shard.end() :]}"] = (
                "shard",
                int(shard[0]),
            )
        for pattern, place in reversed(places.items()):
            stem, dot, last = pattern.rpartition(".")
            for key, suffix in ((pattern, ""), (stem, dot + last)):
                # A model that was saved without its head has no prefix.
                if known := next((k for k in (key, f"model.{key}") if k in self._names), None):
                    return [
                        replace(part, name=part.name.replace("{layer}", layer) + suffix)
                        for part in Part.listed(self._names[known])
                    ], place
        return None


def by_layer(name: str) -> str:
    """A sort key that puts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(6), name)


def is_rotated(name: str) -> bool:
    """Whether the order of this tensor's rows depends on RoPE's pairing."""
    return bool(re.fullmatch(r"(v\.)?blk\.\d+\.attn_[qk](_norm)?\.(weight|bias)", name))
