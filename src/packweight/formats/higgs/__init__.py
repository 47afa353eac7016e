"""HIGGS (arXiv 2411.17525): a Hadamard rotation makes weights Gaussian, and a grid made for Gaussians rounds them."""
