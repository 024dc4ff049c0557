"""What a fit means: that it exists, how certain it is, and what each column contributes."""
