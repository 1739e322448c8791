"""The primitives in which networks and attacks spend their time.

Each has one entry function, which selects a variant for the device.
Callers choose only between exact and `approximate` results; the latter
treat values within about 1e-4 of each other as ties. Searches return indices, so the
gathers that follow keep first and second derivatives.
"""
