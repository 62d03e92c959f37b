"""Regenerate files in recorded/: ``python -m tests.contracts.record NAME [NAME ...]``."""

import argparse
from importlib import import_module

import matplotlib

from tests.contracts.records import write_record

if __name__ == "__main__":
    matplotlib.use("agg")
    matplotlib.rcParams["figure.max_open_warning"] = 0
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="+", choices=["analyses", "densities", "idata", "signatures", "tables"]
    )
    for name in parser.parse_args().names:
        write_record(name, import_module(f"tests.contracts.test_{name}").build_record())
