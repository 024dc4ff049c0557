"""Ways to minimise an objective. They are plain Python, and know nothing of Lightning.

Start with `solver.py`, which is the one loop.
"""
