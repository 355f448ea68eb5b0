"""One module a verb. Each returns a result and prints nothing."""
