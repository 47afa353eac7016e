"""The public functions that give a model packed weights or take them away, and then tell the libraries around it."""
