"""The procedures that combine marginals and dependence: in two stages, or in one posterior."""
