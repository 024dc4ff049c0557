"""What is built on fitting: the command line, probes, the report and its plots."""
