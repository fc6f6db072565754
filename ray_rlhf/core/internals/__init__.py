"""Every use of a library's private API, in one module for each library.

tests/core/test_internals.py fails when one of them moves, or when another module uses one.
"""
