"""Terms: each turns one or more of a table's columns into features."""
