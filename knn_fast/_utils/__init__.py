"""Utilities that know nothing about nearest neighbors."""
