"""Everything that touches Lightning or torchmetrics."""
