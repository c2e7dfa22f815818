"""Follow tensor axes through a forward pass: which index frames, and which are mixed."""
