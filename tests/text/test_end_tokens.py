import pytest

import nopal
from nopal.testing import tiny_model
from vocabularies import tiny_spm


def load(folder, ends):
    model = tiny_model("llama", metadata={"tokenizer.ggml.eos_token_ids": ends})
    return nopal.load(model.write(folder / "model.gguf"))


@pytest.mark.parametrize("token", [2, 300, 303])
def test_every_listed_end_token_stops_a_reply(token, tmp_path):
    model = load(tmp_path, [300, 301, 302, 303])
    reply = model.generate("Hi", logit_bias={token: 100}, max_tokens=3)
    assert (reply.finish_reason, reply.tokens) == ("stop", [])


@pytest.mark.parametrize("ends", [[2, 512], [-1], [1.5]])
def test_a_bad_list_is_refused(ends, tmp_path):
    with pytest.raises(nopal.ModelError, match="eos_token_ids"):
        load(tmp_path, ends)


@pytest.mark.parametrize("kind", [1, 3, 4], ids=["normal", "control", "added"])
@pytest.mark.parametrize(
    ("markers", "ends"),
    [
        (["<|im_start|>", "<|im_end|>"], {2, 4}),
        (["<|turn>", "<turn|>"], {2, 4}),
        (["<｜User｜>", "<｜end▁of▁sentence｜>"], {2, 4}),
        (["<|end|>", "<|call|>"], {2, 3}),
        (["<|end|>", "<|call|>", "<|return|>"], {2, 4, 5}),
    ],
)
def test_the_usual_end_tokens_count_whatever_their_type(build, markers, ends, kind):
    keys = tiny_spm(*markers)
    keys["token_type"][2 : 3 + len(markers)] = [kind] * (1 + len(markers))
    tokenizer, template = build(keys)
    assert template.end_tokens == ends
    assert tokenizer.decode(ends) == ""
