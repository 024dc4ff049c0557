"""The model: one `nn.Linear`, its class structures and their likelihoods."""
