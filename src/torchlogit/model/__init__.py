"""The model: one `nn.Linear`, and the families that give its outputs a meaning."""
