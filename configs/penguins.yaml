# A mixed table: numbers, categories and missing values, with no preparation.
data: example:penguins
target: species
categorical: [year]   # would otherwise be read as a number
