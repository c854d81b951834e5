"""The largest of 4,096 numbers. Judge XLA on it with `accy check examples/peak.py --on xla`."""

import accy

peak = accy.trace(lambda x: x.max("i"), accy.spec(accy.f32, i=4096))
