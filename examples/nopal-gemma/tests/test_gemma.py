import numpy as np
import pytest

import nopal
from nopal.testing import Conformance, tiny_model

WINDOW, SCORE_CAP, LOGIT_CAP = 8, 2.0, 3.0  # small, so that each has an effect


def tiny(layers=2):
    model = tiny_model(
        "gemma2",
        layers=layers,
        head_size=32,
        tied=True,
        control_tokens=("<start_of_turn>", "<end_of_turn>"),
        metadata={
            "{arch}.attention.sliding_window": WINDOW,
            "{arch}.attn_logit_softcapping": SCORE_CAP,
            "{arch}.final_logit_softcapping": LOGIT_CAP,
        },
    )
    model.add("blk.{layer}.post_attention_norm.weight", 64)
    model.add("blk.{layer}.post_ffw_norm.weight", 64)
    return model


class TestGemma2(Conformance):
    arch = "gemma2"
    end_tokens = ("<end_of_turn>",)
    prompt = (
        "<s><start_of_turn>user\nZero\n\nOne<end_of_turn>\n<start_of_turn>model\nTwo<end_of_turn>\n"
        "<start_of_turn>user\nThree<end_of_turn>\n<start_of_turn>model\n"
    )

    def model(self):
        return tiny()


PLACES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "post_ffw_norm": "post_feedforward_layernorm",
}


@pytest.mark.parametrize(("layers", "query_scalar"), [(4, 32), (46, 16)], ids=["2B", "27B"])
def test_logits_equal_those_of_transformers(layers, query_scalar, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.Gemma2Config(
        vocab_size=512,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        rms_norm_eps=1e-5,
        query_pre_attn_scalar=query_scalar,
        sliding_window=WINDOW,
        attn_logit_softcapping=SCORE_CAP,
        final_logit_softcapping=LOGIT_CAP,
        attn_implementation="eager",  # the default leaves the softcap out
    )
    ours, theirs = tiny(layers), transformers.Gemma2ForCausalLM(config)
    names = {"token_embd": "embed_tokens", "output_norm": "norm"}
    for n in range(layers):
        names |= {f"blk.{n}.{name}": f"layers.{n}.{place}" for name, place in PLACES.items()}
    weights = {
        f"{place}.weight": torch.tensor(ours.tensors[f"{name}.weight"] - name.endswith("norm"))
        for name, place in names.items()
    }
    theirs.model.load_state_dict(weights)
    ids = np.random.default_rng(0).integers(512, size=4 * WINDOW).tolist()
    wanted = theirs(torch.tensor([ids])).logits[0].detach().numpy()
    with nopal.load(ours.write(tmp_path / "model.gguf", "F32")) as model:
        found = model.session().eval(ids, all_logits=True)
    assert (np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)).max() < 0.01
