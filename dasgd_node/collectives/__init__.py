"""Calls that all members of a view make together, in the same order and with the same tag.

Each may raise `Regroup`, and may have returned at some members when it raises at others.
"""
