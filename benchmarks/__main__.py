"""`make bench`: runs the benchmarks in the arguments, by default all, on two cores."""

import os
import sys
from importlib import import_module

BENCHMARKS = ("engine", "tuning", "commands", "subfind", "tables", "predict", "interfaces")
BENCHMARKS += ("scaling", "transfer", "groups", "eco")

if __name__ == "__main__":
    requested_benchmarks = sys.argv[1:] or BENCHMARKS
    if unknown_benchmarks := sorted(set(requested_benchmarks) - set(BENCHMARKS)):
        sys.exit(f"Unknown benchmarks {unknown_benchmarks}. Choose from {', '.join(BENCHMARKS)}.")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for name in requested_benchmarks:
        print(f"\n[{name}]", flush=True)
        import_module(f"benchmarks.{name}").main()
