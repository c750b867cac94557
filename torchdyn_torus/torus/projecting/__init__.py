"""From a torus to a field that holds it. Start reading at `projection`."""
