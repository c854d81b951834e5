"""Pretrained models from Hugging Face, which are downloaded on first use."""

import copy

import pytest

import accy
from tests.accy.interop.pytorch.support import assert_agrees, plain, randn, run, torch

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow
LOOSE = {"rtol": 1e-4, "atol": 2e-4}
TEXTS = ["A compiler is only as good as the tests that judge it.", "Short one."]


def load(kind, name):
    # Newer releases would otherwise swap in layers from the Hub's kernel repositories.
    options = {"use_kernels": False} if hasattr(transformers.PreTrainedModel, "use_kernels") else {}
    return getattr(transformers, kind).from_pretrained(name, **options)


def test_distilgpt2_with_and_without_a_cache():
    name = "distilbert/distilgpt2"
    model = load("AutoModelForCausalLM", name)
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXTS[0], return_tensors="pt").input_ids
    program = assert_agrees(model, ids, device="cpu", **LOOSE)
    assert program.results.keys == ("logits", "past_key_values")
    with torch.no_grad():
        cache = model(ids[:, :-1]).past_key_values

    def decode(token, cache):
        return model(token, past_key_values=cache)

    actual = run(accy.from_torch(decode, ids[:, -1:], cache), ids[:, -1:], cache, device="cpu")
    torch.testing.assert_close(actual, plain(decode(ids[:, -1:], copy.deepcopy(cache))), **LOOSE)
    accy.from_torch(lambda token: decode(token, cache).logits, ids[:, -1:])
    assert cache.get_seq_length() == ids.shape[1] - 1


def test_minilm_with_padding_that_the_example_lacks():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = load("AutoModel", name)
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        TEXTS, padding=True, return_tensors="pt"
    )
    ids, mask = batch.input_ids, batch.attention_mask
    actual = run(accy.from_torch(model, ids, torch.ones_like(mask)), ids, mask, device="cpu")
    torch.testing.assert_close(actual, plain(model(ids, mask)), **LOOSE)
    assert len(accy.from_torch(lambda batch: model(**batch), batch).inputs) == len(batch)


def test_resnet50():
    model = load("AutoModelForImageClassification", "microsoft/resnet-50")
    assert_agrees(model, randn(1, 3, 224, 224), device="cpu", **LOOSE)
