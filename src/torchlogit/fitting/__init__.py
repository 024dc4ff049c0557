"""The recipes: one fit, a penalty search, many fits, and the differentiable fit."""
