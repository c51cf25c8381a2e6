"""Short names for Gemma models, as Ollama spells them."""

ALIASES = {
    **{
        f"gemma2:{size}": f"bartowski/gemma-2-{size}-it-GGUF:Q4_K_M" for size in ("2b", "9b", "27b")
    },
    **{
        f"gemma3:{size}": f"unsloth/gemma-3-{size}-it-GGUF:Q4_K_M"
        for size in ("270m", "1b", "4b", "12b", "27b")
    },
    **{
        f"gemma4:{size.lower()}": f"unsloth/gemma-4-{size}-it-GGUF:Q4_K_M"
        for size in ("E2B", "E4B", "31B")
    },
    "gemma4:26b": "unsloth/gemma-4-26B-A4B-it-GGUF:Q4_K_M",
}
ALIASES |= {
    name.partition(":")[0]: ALIASES[name] for name in ("gemma2:9b", "gemma3:4b", "gemma4:e4b")
}
