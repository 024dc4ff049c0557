"""Running a solver or an optimiser: directly, or under Lightning through `LogisticModule`."""
