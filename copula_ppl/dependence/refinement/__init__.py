"""Dense corrections of a fitted graph: a kernel regression on all features, and a mixture over periods."""
