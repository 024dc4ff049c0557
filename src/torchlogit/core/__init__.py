"""The model, its objective and its solvers. A reader starts here."""
