"""The calls of DeepSeek, GLM and Kimi, through short templates that write them as theirs do."""

import pytest

from dialects import TOOLS
from vocabularies import calls_in, shown, tiny_bpe

WORDS = ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
DEEPSEEK = FIRST, BEGIN, SEP, END, LAST = [f"<\uff5ctool▁{word}\uff5c>" for word in WORDS]
GLM = ["<|observation|>", "<|user|>", "<tool_call>", "</tool_call>"]
WORDS = (
    "calls_section_begin",
    "call_begin",
    "call_argument_begin",
    "call_end",
    "calls_section_end",
)
KIMI = [*(f"<|tool_{word}|>" for word in WORDS), "<|im_middle|>", "<|im_end|>"]
NAME, TEXT = "{{ tool.function.name }}", "{{ '' + tool['function']['arguments'] + '' }}"
ARGUMENTS = '{"port": "Cádiz"}'


def tags(gap):
    pair = f"<arg_key>{{{{ k }}}}</arg_key>{gap}<arg_value>{{{{ v }}}}</arg_value>{gap}"
    pairs = f"{{% for k, v in tool.function.arguments.items() %}}{pair}{{% endfor %}}"
    return f"<tool_call>{NAME}{gap}{pairs}</tool_call>"


# The control tokens, the part of a template that writes a call, and what that should give.
CASES = {
    "DeepSeek V3": (
        DEEPSEEK,
        f"{FIRST}{BEGIN}function{SEP}{NAME}\n```json\n{TEXT}\n```{END}{LAST}",
        f"{FIRST}{BEGIN}function{SEP}tide\n```json\n{ARGUMENTS}\n```{END}{LAST}",
    ),
    "DeepSeek V3.1": (
        DEEPSEEK,
        f"{FIRST}{BEGIN}{NAME}{SEP}{TEXT}{END}{LAST}",
        f"{FIRST}{BEGIN}tide{SEP}{ARGUMENTS}{END}{LAST}",
    ),
    "GLM-4.6": (
        GLM,
        tags("\n"),
        "<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Cádiz</arg_value>\n</tool_call>",
    ),
    "GLM-4.7": (
        GLM,
        tags(""),
        "<tool_call>tide<arg_key>port</arg_key><arg_value>Cádiz</arg_value></tool_call>",
    ),
    "Kimi K2": (
        KIMI,
        "<|im_middle|>{}{}{{{{ tool.id }}}}{}{{{{ tool.function.arguments | tojson }}}}{}{}".format(
            *KIMI
        ),
        "{}{}functions.tide:0{}{arguments}{}{}".format(*KIMI, arguments=ARGUMENTS),
    ),
}
TALK = [
    {"role": "user", "content": "When?"},
    {
        "role": "assistant",
        "tool_calls": [{"id": "call_7", "function": {"name": "tide", "arguments": ARGUMENTS}}],
    },
    {"role": "tool", "tool_call_id": "call_7", "content": "Noon"},
]


def family(build, name):
    markers, source, _ = CASES[name]
    calls = "{% for tool in m.tool_calls or [] %}" + source + "{% endfor %}"
    turns = "{% for m in messages %}{{ m.tool_call_id }} {{ m.content }}" + calls + "{% endfor %}"
    template = "{{ tools | tojson }}" + turns + "{{ '<think>' if thinking }}"
    return build(tiny_bpe("<bos>", "<eos>", *markers), "deepseek2", template=template)


def spelt(tokenizer, ids):
    return shown(tokenizer, ids).replace("⟦", "").replace("⟧", "")


@pytest.mark.parametrize("name", CASES)
def test_a_call_is_written_and_read(build, name):
    tokenizer, template = family(build, name)
    call = CASES[name][2]
    assert call in spelt(tokenizer, template.encode(TALK, TOOLS))
    written = tokenizer.encode(call, bos=False, special=True)
    assert calls_in(tokenizer, template, written, "tide") == [("tide", {"port": "Cádiz"})]


def test_kimi_finds_a_result_by_the_id_that_it_would_have_written(build):
    tokenizer, template = family(build, "Kimi K2")
    assert "functions.tide:0 Noon" in spelt(tokenizer, template.encode(TALK, TOOLS))


def test_deepseek_is_told_to_think_by_its_own_variable(build):
    tokenizer, template = family(build, "DeepSeek V3.1")
    prompts = [spelt(tokenizer, template.encode(TALK[:1], think=think)) for think in (True, False)]
    assert [prompt.endswith("<think>") for prompt in prompts] == [True, False]
