"""The implementations behind `Index`: dense, sparse and pairwise."""
