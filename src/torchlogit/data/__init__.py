"""From what the user passes to labelled rows of features."""
