"""`python train.py ARGS` in a checkout is `graphtrain train ARGS`."""

import sys

from graphtrain.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
