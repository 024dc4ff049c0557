"""Where a fit runs: devices, ranks and files."""
