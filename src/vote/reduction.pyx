"""Compiled reductions from neighbors to predictions, and label factorization.

This extension does not depend on the instruction set, so it is built once.
"""

include "vote/_layer.pxi"
