"""From recordings to a torus. Start reading at `fit`, then `search`."""
