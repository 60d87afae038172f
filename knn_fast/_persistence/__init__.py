"""Saved models, in the format that docs/saved-models.md defines. No module here imports an estimator.

FittedState <-> document <-> JSON and arrays <-> zip file
       state_format.py   codec.py          archive.py
       encoder_format.py

A pickle holds the same document (pickle_format.py), and migration.py upgrades an older one. The package is imported
lazily, at the first save, load or pickle.
"""
