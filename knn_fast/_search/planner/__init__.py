"""Chooses a plan for dense rows, and builds its index. All plans return the same neighbors, at different speeds."""
