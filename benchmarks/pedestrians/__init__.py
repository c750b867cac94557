"""The experiment of Yu and Kim (arXiv:2609.00503), on public pedestrian tracks."""
