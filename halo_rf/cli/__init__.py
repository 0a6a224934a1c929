"""The command line: Hydra, output directories and sweeps. `commands` has one module per command."""
