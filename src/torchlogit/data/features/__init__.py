"""From a source's columns to features."""
