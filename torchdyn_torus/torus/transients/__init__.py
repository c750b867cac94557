"""Recordings that start off their torus, to a smooth field that says how they settle."""
