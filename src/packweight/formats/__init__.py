"""What the bits mean: layouts, reference decoders and encoders. Importing the package itself needs no torch."""
