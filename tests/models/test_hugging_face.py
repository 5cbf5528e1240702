"""`hf:` on folders that transformers itself has written."""

import json

import pytest
import torch

import kit

transformers = pytest.importorskip("transformers")
IDS = torch.tensor([[1, 5, 2, 7]])


@pytest.fixture
def classifier(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=10, intermediate_size=8, **sizes)
    model = transformers.BertForSequenceClassification(config).eval()
    model.save_pretrained("repo")
    return model


def restate(folder, **changes):
    path = folder / "repo/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_subfolders_own_bfloat16_weights_load_as_float32(classifier):
    classifier.classifier.bias.data += 3
    classifier.bfloat16().save_pretrained("repo/other")
    model = kit.load_model("hf:repo", pretrained=True, subfolder="other")
    assert torch.equal(model(IDS).logits, classifier.float()(IDS).logits)
    assert kit.load_model("hf:repo", subfolder="other").dtype == torch.float32
    assert kit.load_model("hf:repo", pretrained=True, dtype="float16").dtype == torch.float16


def test_the_revision_and_token_reach_the_weights_and_the_token_no_report(classifier, monkeypatch):
    kind, asked = type(classifier), []
    load = kind.from_pretrained
    monkeypatch.setattr(kind, "from_pretrained", lambda *a, **k: asked.append(k) or load(*a, **k))
    model = kit.load_model("hf:repo", pretrained=True, revision="v2", token="made-up")
    assert (asked[0]["revision"], asked[0]["token"]) == ("v2", "made-up")
    code = kit.trace_shapes(model, IDS).code
    assert "revision='v2', token=True" in code and "made-up" not in code


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        (None, "no place for the stored classifier"),
        (["BertForOwnTask"], "no class BertForOwnTask"),
        (["BertForMaskedLM"], "lacks cls.predictions.*random"),
    ],
)
def test_a_head_that_is_dropped_or_made_up_is_told(classifier, tmp_path, stated, words):
    restate(tmp_path, architectures=stated)
    with pytest.warns(UserWarning, match=words):
        kit.load_model("hf:repo", pretrained=True)


@pytest.mark.parametrize("model_type", ["bert", "own"])
def test_remote_code_is_explained_and_never_run(classifier, tmp_path, model_type):
    (tmp_path / "repo/own.py").write_text("open('ran', 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    restate(tmp_path, architectures=["OwnModel"], auto_map=classes, model_type=model_type)
    with pytest.raises(kit.KitError, match="code from its own repository"):
        kit.load_model("hf:repo", pretrained=True, trust_remote_code=True)
    assert not (tmp_path / "ran").exists()


def test_a_transformers_that_can_run_code_unasked_is_refused(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.4.0")
    with pytest.raises(kit.KitError, match=r"transformers>=5\.5"):
        kit.load_model("hf:repo")
