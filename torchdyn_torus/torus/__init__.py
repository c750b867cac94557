"""The mathematics of tori. Nothing here imports Lightning or torchdyn."""
