import json
import tracemalloc

import numpy as np
import pytest

import nopal
from commands import failure, invoke, output, parsed
from nopal.testing import tiny_model
from nopal.tools import perplexity

TEXT = "Hello world, my name is the user. " * 6


def test_tokenize_shows_ids_and_pieces(path, model):
    tokens = parsed("tokenize", path, input="Hi é".encode("utf-16"))
    assert [token["id"] for token in tokens] == model.tokenizer.encode("Hi é")
    assert [token["token"] for token in tokens] == ["<s>", "▁Hi", "▁", "<0xC3>", "<0xA9>"]
    assert [token["piece"] for token in tokens] == ["", " Hi", " ", "\\xc3", "\\xa9"]
    assert output("tokenize", path, "Hi").endswith('▁Hi    " Hi"\n')
    assert output("tokenize", path, "<|im_end|>", "--special", "--ids") == "1 4\n"
    assert output("tokenize", path, "<|im_end|>", "--special", "--ids", "--no-bos") == "4\n"
    assert "not both" in failure("tokenize", path, "Hi", "-f", "-")


def test_embed_prints_the_librarys_vectors(path, model):
    lines = list(map(json.loads, output("embed", path, input="a b\r\n\r\né\r\n").splitlines()))
    assert [line["text"] for line in lines] == ["a b", "é"]
    assert (np.float32([line["embedding"] for line in lines]) == model.embed(["a b", "é"])).all()
    last = json.loads(output("embed", path, "a b", "--pooling", "last", "--no-normalize"))
    assert (
        np.float32(last["embedding"]) == model.embed("a b", pooling="last", normalize=False)
    ).all()
    assert "text 2" in failure("embed", path, "a", "x" * 50, "-c", 8)
    assert "text 300" in invoke("embed", path, *["a"] * 299, "x" * 50, "-c", 8).stderr
    cut = [output("embed", path, "x" * n, "-c", 8, "--truncate") for n in (50, 60)]
    assert json.loads(cut[0])["embedding"] == json.loads(cut[1])["embedding"]
    assert "no text" in failure("embed", path, input="\n")


def test_embed_pools_as_the_file_says(path):
    stated = output("embed", path, "a b", "--override-kv", "llama.pooling_type=3")
    assert stated == output("embed", path, "a b", "--pooling", "last")
    assert stated != output("embed", path, "a b")


@pytest.mark.parametrize("bos", [True, False])
def test_perplexity_and_divergence_equal_torchs(tmp_path, monkeypatch, bos):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(perplexity, "_LOGITS_AT_ONCE", 5 * 512)
    tiny = tiny_model("llama", metadata={"tokenizer.ggml.add_bos_token": bos})
    coarse, fine = tiny.write(tmp_path / "a.gguf", "Q4_0"), tiny.write(tmp_path / "b.gguf")
    ids = nopal.load_tokenizer(fine).encode(TEXT, bos=False)[:50]
    windows = [[1] * bos + ids[at : at + 16 - bos] for at in range(0, 50, 16 - bos)]
    targets = torch.tensor([id for window in windows for id in window[1:]])

    def logprobs(path):
        with nopal.load(path) as model:
            rows = [model.session().eval(window, all_logits=True)[:-1] for window in windows]
        return torch.tensor(np.concatenate(rows)).double().log_softmax(1)

    ours, theirs, functions = logprobs(coarse), logprobs(fine), torch.nn.functional
    divergence = functions.kl_div(ours, theirs, reduction="none", log_target=True).sum(1)
    arguments = ("perplexity", coarse, "-f", "-", "--against", fine, "-c", 16, "-n", 50)
    result = parsed(*arguments, input=TEXT)
    assert result["tokens"] == len(targets)
    assert result["perplexity"] == pytest.approx(functions.nll_loss(ours, targets).exp().item())
    assert result["reference"] == pytest.approx(
        {
            "perplexity": functions.nll_loss(theirs, targets).exp().item(),
            "kl_mean": divergence.mean().item(),
            "kl_99th_percentile": divergence.quantile(0.99).item(),
            "top_token_agreement": (ours.argmax(1) == theirs.argmax(1)).double().mean().item(),
        }
    )
    assert f"{divergence.mean():.5f}" in output(*arguments, input=TEXT)


def test_a_model_differs_from_itself_only_by_its_cache(path):
    arguments = ("perplexity", path, "-f", "-", "--against", path)
    same = parsed(*arguments, input=TEXT)["reference"]
    assert (same["kl_mean"], same["top_token_agreement"]) == (0, 1)
    assert parsed(*arguments, "--kv-type", "q8_0", input=TEXT)["reference"]["kl_mean"] > 0


def test_perplexity_never_holds_a_whole_windows_logits(model, monkeypatch):
    monkeypatch.setattr(perplexity, "_LOGITS_AT_ONCE", 16 * 512)
    model.tokenizer.encode(TEXT)
    tracemalloc.start()
    try:
        assert perplexity.score(model, TEXT * 40, window=1024).tokens > 2048
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1024 * 512 * 4 / 2


def test_perplexity_refuses_what_it_cannot_measure(path, tmp_path):
    other = tiny_model("llama").write(tmp_path / "m.gguf")
    arguments = ("perplexity", path, "-f", "-")
    assert "different vocabularies" in failure(*arguments, "--against", other, input=TEXT)
    assert "too short" in failure(*arguments, input="")
    assert "at least 2" in failure(*arguments, "-c", 1, input=TEXT)
