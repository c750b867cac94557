"""Tori as Fourier series, their frames, and smooth functions of the state."""
