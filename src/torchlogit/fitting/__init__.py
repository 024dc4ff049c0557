"""The recipes: one fit, a penalty search, and the differentiable fit."""
