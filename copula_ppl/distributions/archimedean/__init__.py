"""The Clayton, Gumbel, Frank and Joe copulas: their generators, their measure of boxes, and a NumPyro distribution."""
