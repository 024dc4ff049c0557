"""Encoded rows in chunks, dense or sparse, behind one protocol."""
