# Minibatch training through autograd. The default solver is usually both faster and exact.
data: example:digits
target: digit
solver: adam          # or sgd; leave lr out to have it set from the data
batch_size: 64
max_epochs: 100
weight_decay: 0.001   # in the objective, and never on the bias
validation: 0.1       # of the training rows
early_stopping: 10    # epochs of patience; the best epoch's weights are kept
