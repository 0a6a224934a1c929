"""One module for each command: it composes its config, calls `halo_rf.api`, and writes."""
