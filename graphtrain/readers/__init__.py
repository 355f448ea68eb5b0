"""One module a format. Each yields chunks of packed graphs."""
