"""Learns feature weights from the targets, and finds the copies of a row, which must not vote for it."""
