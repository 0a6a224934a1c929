"""The workflows, which are the Python interface (docs/python.md). The commands call them too."""
