"""What users hold: the fitted model, its file, its decisions and its scores."""
