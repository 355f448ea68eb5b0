"""Time graphtrain beside a plain PyG loop. Run nothing else on the machine meanwhile.

GRAPHTRAIN_DATA=DIR python scripts/benchmark.py [MODE] [--only TEXT]
"""

import argparse

import torch
from benchmarks import epochs, gpu, processes, reading, sides

from graphtrain.runs.provenance import hardware, versions

MODES = {
    "epochs": epochs.main,
    "compiled": epochs.compiled,
    "study": processes.study,
    "memory": processes.memory,
    "reading": reading.main,
    "scale": reading.scale,
    "sides": sides.main,
    "gpu": gpu.main,
}


def main() -> None:
    modes = "\n".join(f"  {name:<9}{(mode.__doc__ or '').splitlines()[0]}" for name, mode in MODES.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"modes:\n{modes}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("mode", nargs="?", choices=MODES, default="epochs")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the rows whose name holds this")
    options = parser.parse_args()
    print(hardware(torch.device("cuda" if options.mode == "gpu" and torch.cuda.is_available() else "cpu")))
    print(versions())
    MODES[options.mode](options.only)


if __name__ == "__main__":
    main()
