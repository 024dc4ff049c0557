"""From files, frames and arrays to encoded rows. Only tables import polars."""
