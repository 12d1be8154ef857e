"""Fixtures of the stacks that released versions created. `make stored` records this version's.

A released fixture is never edited, because it represents users' existing state.
"""
