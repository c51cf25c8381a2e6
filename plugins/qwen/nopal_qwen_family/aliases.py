"""Short names for Qwen models, as Ollama spells them."""

ALIASES = {
    **{
        f"qwen2.5:{size.lower()}": f"bartowski/Qwen2.5-{size}-Instruct-GGUF:Q4_K_M"
        for size in ("0.5B", "1.5B", "3B", "7B", "14B", "32B")
    },
    **{
        f"qwen2.5-coder:{size.lower()}": f"bartowski/Qwen2.5-Coder-{size}-Instruct-GGUF:Q4_K_M"
        for size in ("1.5B", "3B", "7B", "14B", "32B")
    },
    **{
        f"qwen3:{size.partition('-')[0].lower()}": f"unsloth/Qwen3-{size}-GGUF:Q4_K_M"
        for size in ("0.6B", "1.7B", "4B", "8B", "14B", "30B-A3B", "32B")
    },
    **{
        f"qwen3.5:{size.partition('-')[0].lower()}": f"unsloth/Qwen3.5-{size}-GGUF:Q4_K_M"
        for size in ("0.8B", "2B", "4B", "9B", "27B", "35B-A3B")
    },
    **{
        f"deepseek-r1:{size.lower()}": f"unsloth/DeepSeek-R1-Distill-Qwen-{size}-GGUF:Q4_K_M"
        for size in ("1.5B", "7B", "14B", "32B")
    },
    **{
        f"qwen3-{task.lower()}:{size.lower()}": f"Qwen/Qwen3-{task}-{size}"
        for task in ("Embedding", "Reranker")
        for size in ("0.6B", "4B", "8B")
    },
    "deepseek-r1:8b": "unsloth/DeepSeek-R1-0528-Qwen3-8B-GGUF:Q4_K_M",
    "qwen3:4b-instruct": "unsloth/Qwen3-4B-Instruct-2507-GGUF:Q4_K_M",
    "qwen3:30b-instruct": "unsloth/Qwen3-30B-A3B-Instruct-2507-GGUF:Q4_K_M",
    "qwen3-vl:4b": "unsloth/Qwen3-VL-4B-Instruct-GGUF:Q4_K_M",
    "qwen3-next:80b": "unsloth/Qwen3-Next-80B-A3B-Instruct-GGUF:Q4_K_M",
    "qwen3-coder:30b": "unsloth/Qwen3-Coder-30B-A3B-Instruct-GGUF:Q4_K_M",
}
ALIASES |= {
    name.partition(":")[0]: ALIASES[name]
    for name in (
        "qwen2.5:7b",
        "qwen2.5-coder:7b",
        "qwen3:8b",
        "qwen3-coder:30b",
        "qwen3-next:80b",
        "qwen3-embedding:0.6b",
        "qwen3-reranker:0.6b",
        "qwen3.5:9b",
        "deepseek-r1:8b",
    )
}
