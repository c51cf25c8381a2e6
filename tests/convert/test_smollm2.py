import numpy as np
import pytest

import nopal
from hf_folders import CORPUS
from nopal import sources


@pytest.mark.real_weights
def test_converted_smollm2_agrees_with_transformers():
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    folder = sources.checkpoint_folder("smollm2")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    messages = [{"role": "user", "content": " ".join(CORPUS)}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    with torch.no_grad():
        expected = reference(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()
    with nopal.load("smollm2") as model:
        assert model.chat_tokens(messages) == ids
        found = torch.tensor(model.session().eval(ids, all_logits=True)).log_softmax(-1).numpy()
    assert np.mean(np.sum(np.exp(expected) * (expected - found), -1)) < 0.01
