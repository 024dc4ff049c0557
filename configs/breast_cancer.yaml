# Two classes, where a missed case costs more than a false alarm.
#   torchlogit train --config configs/breast_cancer.yaml
# Every key is also a flag and a keyword of torchlogit.fit. Flags override this file.
data: example:breast_cancer   # or a path, relative to the working directory
target: diagnosis
positive: malignant           # precision, recall and the threshold refer to this label
holdout: 0.2                  # scored at the end, and used for nothing else
threshold:                    # chosen on out-of-fold scores of the training rows
  min_recall: 0.95
