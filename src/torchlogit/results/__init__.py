"""What a fit gives: the classifier, its inference and its metrics."""
