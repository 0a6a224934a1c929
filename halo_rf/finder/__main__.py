"""`python -m halo_rf.finder [DIRECTORY]` retrains the built-in model; `make weights` runs it."""

from argparse import ArgumentParser
from pathlib import Path

from halo_rf.finder.training import BUILTIN_DIRECTORY, train_builtin_model


def main() -> None:
    """Train the built-in model, and save it in the directory named on the command line."""
    parser = ArgumentParser(description="Reproduce the built-in group finder's weights.")
    parser.add_argument(
        "output_directory",
        nargs="?",
        type=Path,
        default=BUILTIN_DIRECTORY,
        help="default: the package's weights directory, which is overwritten",
    )
    output_directory = parser.parse_args().output_directory
    print("Training the built-in model ...", flush=True)
    train_builtin_model().save(output_directory)
    print(f"Saved in {output_directory}")


if __name__ == "__main__":
    main()
