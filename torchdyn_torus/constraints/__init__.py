"""What a field is asked to do near a torus, and the measure of what it does there."""
