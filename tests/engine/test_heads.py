"""Draft heads: wired as transformers wires them, and changing no token."""

import copy
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import nopal
import tiny_transformers as tiny
from decoders import outcome
from hf_folders import gguf_contents
from nopal.convert.pipeline import convert_folder
from nopal.hooks import drafting
from nopal.plugin import DraftHead, hookimpl, ops
from nopal.runtime.drafts import Drafter
from nopal.runtime.guessers import Head
from nopal.sampling.sampler import Sampler

OPTIONS = {"max_tokens": 30, "temperature": 0, "logprobs": 2, "logit_bias": {1: -1e9}}
WIDE = {"sliding_window": 99}  # transformers gives the assistant one more key in a full window


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """A model with its head, and what the head gives for (state, next token) pairs.

    The head's layer is a model of one layer, so transformers does its attention.
    """
    torch = pytest.importorskip("torch")
    model, folder = tiny.build("qwen3_5_text"), tmp_path_factory.mktemp("qwen")
    one = tiny.HYBRID | {"layer_types": [tiny.F], "num_hidden_layers": 1}
    layer = tiny.build("qwen3_5_text", one).model
    rng = np.random.default_rng(0)
    shapes = {"fc": (64, 128), "pre_fc_norm_embedding": 64, "pre_fc_norm_hidden": 64}
    own = {
        name: np.float32(np.float16(rng.normal(0, 1 / 8, size))) for name, size in shapes.items()
    }
    weights = load_file(tiny.save(model, folder) / "model.safetensors")
    weights |= {f"mtp.{name}.weight": values for name, values in own.items()}
    weights |= {f"mtp.{k}": v.numpy() for k, v in layer.state_dict().items() if "embed" not in k}
    save_file(weights, folder / "model.safetensors")

    def norm(x, name):
        return (
            x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * (1 + torch.tensor(own[name]))
        )

    @torch.no_grad()
    def guess(tokens, drafts):
        states = torch.cat([torch.zeros(1, 64), model.model(torch.tensor([tokens[:-1]]))[0][0]])
        for count in range(len(drafts) + 1):
            embedded = model.model.embed_tokens(torch.tensor(tokens + drafts[:count]))
            both = [norm(embedded, "pre_fc_norm_embedding"), norm(states, "pre_fc_norm_hidden")]
            x = torch.cat(both, -1) @ torch.tensor(own["fc"]).T
            states = torch.cat([states, layer(inputs_embeds=x[None])[0][0, -1:]])
        return model.lm_head(states[-1]).numpy()

    return convert_folder(folder, folder / "model.gguf", "F16").path, {}, guess


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = tiny.build("gemma4_text", tiny.DECODERS["gemma4_text"] | WIDE)
    text = tiny.SIZES | tiny.GEMMA4 | WIDE | {"hidden_size": 32, "final_logit_softcapping": None}
    text |= {
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "model_type": "gemma4_text",
    }
    config = transformers.Gemma4AssistantConfig(
        text_config=copy.deepcopy(text), backbone_hidden_size=64
    )
    assistant = tiny.randomized(transformers.Gemma4AssistantForCausalLM(config).eval())
    for key, values in (*model.state_dict().items(), *assistant.state_dict().items()):
        if "q_norm" in key:  # nothing else scales the scores, and large ones magnify rounding
            values /= 8

    @torch.no_grad()
    def guess(tokens, drafts):
        seen = model.model(torch.tensor([tokens[:-1]]), return_shared_kv_states=True)
        state, place = seen.last_hidden_state[:, -1:], torch.tensor([[len(tokens) - 1]])
        for token in tokens[-1:] + drafts:
            x = torch.cat([model.model.embed_tokens(torch.tensor([[token]])), state], -1)
            out = assistant(
                inputs_embeds=x, position_ids=place, shared_kv_states=seen.shared_kv_states
            )
            state = out.last_hidden_state
        return out.logits[0, 0].numpy()

    folder = tmp_path_factory.mktemp("gemma")
    path = convert_folder(
        tiny.save(model, folder / "a"), folder / "model.gguf", "F16", pre_tokenizer="gpt-2"
    ).path
    head = convert_folder(tiny.save(assistant, folder / "b"), folder / "head.gguf", "F16").path
    return path, {"draft": head}, guess


@pytest.fixture(params=["qwen", "gemma"])
def family(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def guesses(monkeypatch):
    """Fills with each guess of a head: the tokens, the drafts before it, and its logits."""
    seen, logits = [], Head.logits

    def watched(self, target, drafts, most):
        if (found := logits(self, target, drafts, most)) is not None:
            seen.append((target.tokens[:], drafts[:], found.copy()))
        return found

    monkeypatch.setattr(Head, "logits", watched)
    return seen


@pytest.fixture
def often_right(monkeypatch):
    """Make a random head guess a reply's tokens, but for every fifth."""

    def know(prompt, reply):
        def foresee(self, logits, ahead):
            place = len(self.ids) - len(prompt) + ahead
            return reply.tokens[place] + (place % 5 == 0)

        monkeypatch.setattr(Sampler, "foresee", foresee)

    return know


def test_each_guess_has_transformers_logits(family, guesses, often_right):
    path, options, reference = family
    expected = nopal.load(path, draft=None).generate(tiny.IDS, **OPTIONS)
    often_right(tiny.IDS, expected)
    reply = nopal.load(path, draft_tokens=3, **options).generate(tiny.IDS, **OPTIONS)
    assert outcome(reply) == outcome(expected)
    assert 15 < reply.stats.accepted_tokens < reply.stats.drafted_tokens
    assert {len(drafts) for _, drafts, _ in guesses} == {0, 1, 2}
    for tokens, drafts, logits in guesses:
        assert tiny.error(logits, reference(tokens, drafts)) < 5e-3


def test_a_head_is_right_from_the_cache_and_from_a_saved_session(family, guesses, tmp_path):
    path, options, reference = family
    model, prompt = nopal.load(path, draft_tokens=1, **options), tiny.IDS * 2
    session = model.session()
    session.generate(prompt, max_tokens=2)
    session.save(tmp_path / "saved")
    prompt = [*session.tokens, 7]
    for each in (model, model.load_session(tmp_path / "saved")):
        guesses.clear()
        assert each.generate(prompt, **OPTIONS | {"max_tokens": 4}).stats.cached_tokens >= 64
        assert tiny.error(guesses[0][2], reference(*guesses[0][:2])) < 5e-3


@pytest.mark.parametrize("draft_tokens", [None, 2])
def test_seeds_schemas_and_batches_keep_their_bits(family, draft_tokens):
    path, options, _ = family
    plain = nopal.load(path, draft=None, threads=1)
    model = nopal.load(path, draft_tokens=draft_tokens, threads=3, **options)
    schema = {"type": "array", "items": {"enum": ["the rain", "el nopal"]}, "minItems": 4}
    prompts = [tiny.IDS[:count] for count in (3, 20, 40)]
    for more in (
        {"temperature": 1, "seed": 4, "top_k": 2},
        {"response_format": {"type": "json_schema", "schema": schema}},
    ):
        replies = model.generate_batch(prompts, **OPTIONS | more)
        assert [*map(outcome, replies)] == [
            outcome(plain.generate(p, **OPTIONS | more)) for p in prompts
        ]
        assert sum(reply.stats.drafted_tokens for reply in replies) > 0


def test_a_shortlist_has_the_full_logits_of_the_common_tokens_and_of_the_texts(
    qwen, guesses, monkeypatch
):
    path, _, reference = qwen
    monkeypatch.setattr(drafting, "_FEWEST_PANELS", 4)
    model, listed = nopal.load(path, draft_tokens=1), []
    learn = Drafter.learn
    monkeypatch.setattr(
        Drafter,
        "learn",
        lambda self, n: listed.append([*map(self._guesser.token, range(128))]) or learn(self, n),
    )
    model.generate([5, 300, 6], **OPTIONS | {"max_tokens": 3})
    tokens, drafts, logits = guesses[0]
    assert {0, *tokens} <= set(listed[0])
    assert tiny.error(logits, reference(tokens, drafts)[listed[0]]) < 5e-3


def test_a_head_in_a_file_of_its_own_is_found_beside_the_model(qwen, gemma, tmp_path, guesses):
    import gguf

    metadata, tensors = gguf_contents(qwen[0])
    for name, is_head in (("mtp-qwen.gguf", True), ("qwen.gguf", False)):
        writer = gguf.GGUFWriter(tmp_path / name, metadata["general.architecture"])
        for key, value in metadata.items():
            if key != "general.architecture":
                writer.add_key_value(
                    key,
                    value,
                    gguf.GGUFValueType.get_type(list(value) if isinstance(value, tuple) else value),
                )
        for key, values in tensors.items():
            if key.startswith("blk.2.") == is_head:
                writer.add_tensor(key, values)
        (
            writer.write_header_to_file(),
            writer.write_kv_data_to_file(),
            writer.write_tensors_to_file(),
        )
        writer.close()
    nopal.load(tmp_path / "qwen.gguf", draft_tokens=1).generate(tiny.IDS, **OPTIONS)
    assert tiny.error(guesses[0][2], qwen[2](*guesses[0][:2])) < 5e-3
    assert nopal.load(tmp_path / "qwen.gguf", draft="lookup")._engine.guess is None
    shutil.copy(gemma[0], tmp_path / "gemma.gguf")
    shutil.copy(gemma[1]["draft"], tmp_path / "mtp-gemma.gguf")
    assert nopal.load(tmp_path / "gemma.gguf")._engine.guess is not None
    (tmp_path / "mtp-gemma.gguf").write_bytes(b"GGUF")
    with pytest.warns(nopal.NopalWarning, match="the draft head is not used"):
        assert nopal.load(tmp_path / "gemma.gguf").generate([5], max_tokens=2).tokens


class Repeating:
    """An outside head, which needs no weights of its own."""

    def __init__(self, change=lambda x, model: x):
        self.change = change

    @hookimpl
    def draft_head(self, x, model):
        return DraftHead(model.linear(self.change(x, model), "embedding"), x)


def test_an_outside_plugin_adds_a_head(gemma, guesses):
    expected = nopal.load(gemma[0], draft=None).generate(tiny.IDS, **OPTIONS)
    reply = nopal.load(gemma[0], plugins=[Repeating()], draft_tokens=1).generate(
        tiny.IDS, **OPTIONS
    )
    assert outcome(reply) == outcome(expected)
    assert guesses[0][2].argmax() == expected.tokens[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, model: ops.conv(x, [1, 1]), "cannot use the op conv"),
        (lambda x, model: ops.add(x, ops.total(model.shared["gemma input", 0])), "only through"),
    ],
)
def test_a_head_that_cannot_run_leaves_the_model_running(gemma, change, message):
    with pytest.warns(nopal.NopalWarning, match=message):
        model = nopal.load(gemma[0], plugins=[Repeating(change)])
    assert len(model.generate(tiny.IDS, **OPTIONS).tokens) == 30
