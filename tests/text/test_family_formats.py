"""The bundled families' formats, on files that have lost their templates."""

import pytest

import vocabularies
from dialects import HARMONY, IM, TOOLS
from nopal.text.style import Style
from scripted import MISTRAL_TOKENS
from vocabularies import calls_in, shown, tiny_bpe

TALK = [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}]
CHATML = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n"
FOURTH = ("<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>")
FAMILIES = {
    "qwen3": (IM, CHATML, '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'),
    "lfm2": (
        (*IM, "<|tool_call_start|>", "<|tool_call_end|>"),
        CHATML,
        "<|tool_call_start|>[now()]<|tool_call_end|>",
    ),
    "gemma3": (
        ("<start_of_turn>", "<end_of_turn>"),
        "<start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\n",
        '{"name": "now", "arguments": {}}',
    ),
    "gemma4": (
        FOURTH,
        "<|turn>system\nS<turn|>\n<|turn>user\nU<turn|>\n<|turn>model\n",
        "<|tool_call>call:now{}<tool_call|>",
    ),
    "mistral3": (
        (*MISTRAL_TOKENS, "<s>", "</s>", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[ARGS]"),
        "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]U[/INST]",
        "[TOOL_CALLS]now[ARGS]{}",
    ),
    "gpt-oss": (
        HARMONY,
        "<|start|>developer<|message|>S<|end|><|start|>user<|message|>U<|end|><|start|>assistant",
        "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}",
    ),
}


def spelt(tokenizer, ids):
    return shown(tokenizer, ids).replace("⟦", "").replace("⟧", "")


@pytest.mark.parametrize("family", FAMILIES)
def test_turns_and_calls_are_written_and_read(build, family):
    markers, prompt, call = FAMILIES[family]
    tokenizer, template = build(tiny_bpe("<bos>", "<eos>", *markers), family)
    assert spelt(tokenizer, template.encode(TALK)).endswith(prompt)
    written = tokenizer.encode(call, bos=False, special=True)
    assert calls_in(tokenizer, template, written, "now") == [("now", {})]
    turns = [
        {"role": "assistant", "tool_calls": [{"function": {"name": "now"}}]},
        {"role": "tool", "content": "Noon"},
    ]
    before, _, after = spelt(tokenizer, template.encode(TALK + turns, TOOLS)).rpartition(call)
    assert "tide" in before
    assert "Noon" in after


def test_a_family_declares_thought_markers_that_its_files_type_as_words(write):
    keys = tiny_bpe("<bos>", "<eos>", *IM, "<think>", "</think>")
    keys["token_type"][-2:] = 4, 4
    tokenizer, template = vocabularies.load(write(keys, "qwen3"))
    assert template._thoughts_for(Style()).close == "</think>"
    assert spelt(tokenizer, template.encode(TALK, think=False)).endswith("<think>\n\n</think>\n\n")
    assert vocabularies.load(write(keys, "llama"))[1]._thoughts_for(Style()) is None
