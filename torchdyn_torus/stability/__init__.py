"""A field's own torus and its stability. Start reading at `newton`, then `normal`."""
