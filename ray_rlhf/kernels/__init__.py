"""GPU kernels in Triton, each behind a torch operator that is plain torch on other devices.

Only the modules named `triton_*` import Triton, and they are imported at the first launch.
"""
