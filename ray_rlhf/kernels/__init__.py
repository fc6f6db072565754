"""Kernels. Those for a GPU are in Triton, each behind an operator that is plain torch elsewhere.

Only the modules named `triton_*` import Triton, and they are imported at the first launch.
"""
