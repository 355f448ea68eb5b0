"""Ways to run a network: the reference, and faster ones that must agree with it."""
