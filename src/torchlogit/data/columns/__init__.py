"""Finding what kind of thing each column holds, and parsing it."""
