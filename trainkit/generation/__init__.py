"""Greedy decoding, sampling and beam search: `Generator` on token ids, and `Predictor` on text."""
