"""Numbers and dates as people write them.

A cell can have several readings, one for each convention. A column is read in the convention that
fits every cell. If two fit and disagree, or none fits, the user is asked.
"""
