"""The commands. `torchlogit.cli` is their entry point."""
