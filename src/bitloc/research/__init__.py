"""The BiLoc paper's experiments: its protocols, ablations and diagnostics."""
