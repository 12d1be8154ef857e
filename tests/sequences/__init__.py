"""Random sequences of valid edits: `edits` change the `model`, and `checker` verifies the host."""
