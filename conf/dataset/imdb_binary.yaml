name: IMDB-BINARY
format: tu
