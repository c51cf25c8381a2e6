"""Short names for these models, as Ollama spells them."""

ALIASES = {
    **dict.fromkeys(
        ("deepseek-coder-v2", "deepseek-coder-v2:16b"),
        "bartowski/DeepSeek-Coder-V2-Lite-Instruct-GGUF:Q4_K_M",
    ),
    **dict.fromkeys(
        ("deepseek-v2", "deepseek-v2:16b"), "mradermacher/DeepSeek-V2-Lite-Chat-GGUF:Q4_K_M"
    ),
    "deepseek-r1:671b": "unsloth/DeepSeek-R1-0528-GGUF:Q4_K_M",
    "deepseek-v3.1": "unsloth/DeepSeek-V3.1-GGUF:Q4_K_M",
    "glm-4.7-flash": "unsloth/GLM-4.7-Flash-GGUF:Q4_K_M",
}
