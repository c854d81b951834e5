"""Whole models in f32 with random weights, forward and as a training step."""
