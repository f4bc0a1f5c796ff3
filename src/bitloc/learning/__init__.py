"""Training and exporting the network. The only package that imports torch."""
