"""Starts PyTorch and hands the process to pytorch.cpp.

Usage: load_pytorch.py LIBRARY PEER INPUTS ROUND_MS ROW...
"""

import ctypes
import importlib
import os
import sys


def main(library: str, *arguments: str) -> None:
    if arguments[0] == "pytorch-expandable":
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    # Imported by name, so that checking this file needs no PyTorch.
    torch = importlib.import_module("torch")
    # Each allocator is set up by its first use.
    torch.empty(1, device="cuda")
    torch.empty(1, pin_memory=True)
    argv = (ctypes.c_char_p * len(arguments))(*map(os.fsencode, arguments))
    ctypes.CDLL(library).run(len(arguments), argv)


if __name__ == "__main__":
    main(*sys.argv[1:])
