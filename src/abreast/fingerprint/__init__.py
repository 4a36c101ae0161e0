"""Decides whether two runs are the same one, for every front end.

A fingerprint is a JSON object with an entry for each thing that shapes the result. `comparison` compares
two of them, and the other modules make the entries.
"""
