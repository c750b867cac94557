"""The `torchdyn-torus` command."""
