"""The public in-memory estimators and trees: the scikit-learn interface over a `FittedState`."""
