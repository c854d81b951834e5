"""A two-layer network with layer norm and softmax. Judge it with `accy check examples/mlp.py`."""

import accy


def layer_norm(x, scale, shift):
    centred = x - x.mean("hidden")
    variance = (centred * centred).mean("hidden")
    return centred / accy.sqrt(variance + 1e-5) * scale + shift


def softmax(logits):
    e = accy.exp(logits - logits.max("label"))
    return e / e.sum("label")


def network(x, w1, b1, scale, shift, w2, b2):
    hidden = accy.maximum(x.contract(w1, "feature") + b1, 0)
    return softmax(layer_norm(hidden, scale, shift).contract(w2, "hidden") + b2)


mlp = accy.trace(
    network,
    accy.spec(accy.f32, batch=32, feature=256),
    accy.spec(accy.f32, feature=256, hidden=256),
    accy.spec(accy.f32, hidden=256),
    accy.spec(accy.f32, hidden=256),
    accy.spec(accy.f32, hidden=256),
    accy.spec(accy.f32, hidden=256, label=10),
    accy.spec(accy.f32, label=10),
)
