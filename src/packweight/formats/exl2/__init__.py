"""EXL2: runs of 8 to 2 bits behind a permutation of the inputs, with a 4-bit scale for each group and output."""
