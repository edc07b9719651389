"""Shows how far trained models are from the limits of the sanity check.

It starts a server for each model and each `model.quantization`, and prints the highest copy loss
with the whole passage and with the shortest context, and the largest difference between runs.
"""

import argparse
from typing import get_args

from appliance.config import Quantization
from benchmarks.folders import model_folder
from benchmarks.server import Server

CONTEXTS = (512, 16)


def figures(folder, quantization, context):
    """Returns the log event of the server's sanity check. A check that fails raises."""
    model = {"quantization": quantization, "max_context": context}
    with Server(folder, model=model, cache={"device_mib": 256, "host_mib": 256}) as server:
        return server.start().logged("sanity_check_passed")[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a folder or a hub id")
    for model in parser.parse_args().models:
        folder = model_folder(model)
        for context in CONTEXTS:
            events = [figures(folder, kind, context) for kind in get_args(Quantization)]
            loss = max(event["copy_loss"] for event in events)
            apart = max(max(event["differences"].values()) for event in events)
            print(
                f"{model}, context {context}: copy loss {loss:.2f}, logprobs apart by {apart:.3f}"
            )


if __name__ == "__main__":
    main()
