"""Descriptions of the data: the attractors that it shows, and the way to them."""
