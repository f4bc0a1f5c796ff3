"""The published networks: DiffLoc, its three 1-bit students, and BiLoc's objective."""
