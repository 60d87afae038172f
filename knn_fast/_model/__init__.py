"""A fitted model without the estimator interface: its state, queries against it, and explanations of predictions."""
