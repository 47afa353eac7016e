"""What a layer computes between its products. All of it is in float32, whatever the dtypes in memory.

Triton 3.6 takes None as an argument, but not inside a tuple. There a missing tensor is any other, with a size of 0.
"""
