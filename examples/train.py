"""Trains a small transformer to continue a line of text.

`python examples/train.py` trains it on the CPU; `accy check examples/train.py` judges one step.
"""

import math

import numpy as np

import accy

TEXT = "a compiler is judged by the numbers that it gives. "
LETTERS = sorted(set(TEXT))

BATCH, CONTEXT, WIDTH, HEADS, HIDDEN = 4, 8, 8, 2, 16
DEPTH = WIDTH // HEADS
RATE = 0.2

# The axes of each weight. A projection sums over those that its input has too.
WEIGHTS = {
    "embedding": {"letter": len(LETTERS), "width": WIDTH},
    "position": {"time": CONTEXT, "width": WIDTH},
    "attend": {"width": WIDTH, "role": 3, "head": HEADS, "depth": DEPTH},
    "mix": {"head": HEADS, "depth": DEPTH, "width": WIDTH},
    "up": {"width": WIDTH, "hidden": HIDDEN},
    "down": {"hidden": HIDDEN, "width": WIDTH},
    "readout": {"width": WIDTH, "letter": len(LETTERS)},
}


def layer_norm(x):
    centred = x - x.mean("width")
    return centred * accy.rsqrt((centred * centred).mean("width") + 1e-5)


def softmax(x, axis):
    e = accy.exp(x - accy.stop_gradient(x.max(axis)))
    return e / e.sum(axis)


def attention(params, x):
    roles = x.contract(params["attend"], "width")
    query = roles.slice(role=0)
    key = roles.slice(role=1).rename(time="past")
    value = roles.slice(role=2).rename(time="past")

    time = accy.iota(accy.i32, "time", time=CONTEXT)
    scores = query.contract(key, "depth") / math.sqrt(DEPTH)
    scores = accy.select(time.rename(time="past") <= time, scores, -math.inf)
    heard = softmax(scores, "past").contract(value, "past")
    return heard.contract(params["mix"], "head", "depth")


def feed_forward(params, x):
    hidden = accy.maximum(x.contract(params["up"], "width"), 0)
    return hidden.contract(params["down"], "hidden")


def loss(params, letters, next_letters):
    x = params["embedding"].gather(letters, "letter") + params["position"]
    x = x + attention(params, layer_norm(x))
    x = x + feed_forward(params, layer_norm(x))
    logits = layer_norm(x).contract(params["readout"], "width")
    return accy.sparse_cross_entropy(logits, next_letters, "letter").mean()


def train_step(params, letters, next_letters):
    value, gradient = accy.value_and_grad(loss)(params, letters, next_letters)
    return {name: params[name] - RATE * gradient[name] for name in params}, value


step = accy.trace(
    train_step,
    {name: accy.spec(accy.f32, axes) for name, axes in WEIGHTS.items()},
    accy.spec(accy.i32, batch=BATCH, time=CONTEXT),
    accy.spec(accy.i32, batch=BATCH, time=CONTEXT),
)


def train(steps, device="cpu"):
    """Yields the loss of each step."""
    random = np.random.default_rng(0)
    params = {
        name: accy.tensor(0.2 * random.standard_normal([*axes.values()], np.float32), *axes)
        for name, axes in WEIGHTS.items()
    }
    text = np.array([LETTERS.index(letter) for letter in TEXT], np.int32)
    update = accy.jit(train_step, device=device)
    for _ in range(steps):
        places = random.integers(len(text), size=(BATCH, 1)) + np.arange(CONTEXT)
        letters = accy.tensor(text.take(places, mode="wrap"), "batch", "time")
        next_letters = accy.tensor(text.take(places + 1, mode="wrap"), "batch", "time")
        params, value = update(params, letters, next_letters)
        yield float(value)


if __name__ == "__main__":
    for count, value in enumerate(train(2001)):
        if count % 200 == 0:
            print(f"step {count:4}  loss {value:.3f}")
