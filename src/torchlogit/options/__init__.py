"""What users may ask for: typed groups of options, their checks, and YAML."""
