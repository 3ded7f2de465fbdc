"""Real models from Hugging Face."""

import numpy as np
import pytest
import torch
from scipy.special import erf

import parity

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore")]

SENTENCES = [
    "A softplus that goes negative makes the loss of a confident prediction negative too.",
    "The ferry leaves at seven, weather permitting.",
    "Which of the two kernels is wrong, and does it matter for my model?",
]


def test_minilm_has_six_erf_chains_that_become_biasgelu(cli, tmp_path):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    name = "Xenova/all-MiniLM-L6-v2"
    rows = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")).encode_batch(SENTENCES)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    np.savez(
        tmp_path / "in.npz", **{k: [getattr(row, v) for row in rows] for k, v in fields.items()}
    )
    found = cli(
        "model", hf_hub_download(name, "onnx/model.onnx"), "--inputs", "in.npz", "--json", "-"
    ).json
    uses = found["activations"]
    assert [(u["activation"], "Erf" in u["operators"], u["runs"]) for u in uses] == [
        ("gelu", True, ["BiasGelu"])
    ] * 6
    ends = [float(end) for use in uses for end in use["range"]]
    assert (min(ends), max(ends)) == pytest.approx((-17, 24), abs=3)
    assert 0 < found["effects"][0]["max_change"] < 1e-4


def test_in_distilgpt2_the_wrong_gelu_moves_the_logits_a_thousand_times_more(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")

        def forward(self, ids):
            return self.model(ids, attention_mask=torch.ones_like(ids), use_cache=False).logits

    def erf_gelu(x):
        return (x * (1 + erf(x.astype(float) / 2**0.5)) / 2).astype(x.dtype)

    name, path = "distilbert/distilgpt2", tmp_path / "m.onnx"
    net = Logits().eval()
    ids = torch.tensor([AutoTokenizer.from_pretrained(name)(" ".join(SENTENCES))["input_ids"]])
    torch.onnx.export(net, (ids,), path, dynamo=False, opset_version=17, input_names=["ids"])
    found = parity.audit(path, ["ort", erf_gelu], inputs=ids.numpy()).audit
    assert [(use.activation, use.runs) for use in found.uses] == [("gelu_tanh", ("FastGelu",))] * 6
    own, wrong = (effect.max_change for effect in found.effects[:2])
    assert (1e-5 < own < 3e-4, 0.02 < wrong < 0.2) == (True, True)
    captured = parity.capture(net, ids, tmp_path / "seen.npz")
    assert sum(key.startswith("gelu_tanh@") for key in captured) == 6
