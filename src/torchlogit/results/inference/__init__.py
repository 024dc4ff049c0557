"""What a fit means: that it exists, and how certain it is."""
