"""Sizes past which input is refused. docs/tables.md lists them."""

CLASSES = 10_000
LEVELS = 1_000_000  # of one category column
FEATURES = 2**24
COEFFICIENTS = 2**26  # features x outputs
UNPENALISED_COEFFICIENTS = 6_000  # the checks for separation and collinearity need the Hessian
COLUMNS = 100_000  # of a table
CELL_CHARACTERS = 1_000_000
NESTING_DEPTH = 100
LINE_CHARACTERS = 2**26
EPOCHS = 5_000  # of a full-batch fit, unless max_epochs is given
TOLERANCE = 1e-6  # its distance from the optimal objective, relatively, unless tolerance is given
EXPANSION = 200  # times its size, that a large compressed file may hold; real tables stay under 30
ALWAYS_EXPANDED_TEXT = 2**25  # bytes that any compressed text may hold; parsed, it takes far more
ALWAYS_EXPANDED_BINARY = 2**29  # and any .npz or workbook
DENSE_CELLS = 2**28  # of a result that is larger than its input: 2 GB of float64
SHEET_CELLS = 2**25  # of a workbook, which cannot be streamed
NGRAM = 8  # words or characters
FORMULA_CHARACTERS = 100_000
FORMULA_TERMS = 20_000  # once its operators are multiplied out
INTERACTION_FACTORS = 8
CURVE_FREEDOM = 100  # of a spline
POLYNOMIAL_DEGREE = 12  # higher powers lose their digits
BINS = 1000
SUBGROUPS = 1000  # that metrics are given for
SWEEP_RUNS = 1000
REASONS = 100  # for each row
