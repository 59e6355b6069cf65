"""Code for the programs that we compare with and that have no build for our Python.

It runs in `.venv-peers`, which `make peers` builds on Python 3.11 or 3.12, so it imports nothing of Underwood's.
"""
