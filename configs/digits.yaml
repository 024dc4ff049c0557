# Ten classes: 8 x 8 images of handwritten digits.
data: example:digits
target: digit
multiclass: softmax   # or ovr, or a nesting of pairs such as [[0, 1], [2, ...]]
weight_decay: auto    # the best by cross-validated log loss; the report draws the path
folds: 5
