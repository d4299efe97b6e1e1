"""Reports on a fitted model: the summary, the table of edges and the ArviZ export."""
