"""Files, frames, arrays and loaders, opened as a table or an array."""
