"""Finding a pose on open ground from the shape of the ground alone."""
