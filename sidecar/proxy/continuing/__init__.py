"""Pausing a stream and going on with it later, and the proof that a model can do that."""
