"""Layers whose phase couples a state to the time elapsed."""
