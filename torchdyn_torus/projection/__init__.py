"""From a constraint to the weights that meet it. Start reading at `projector` and `refinement`."""
