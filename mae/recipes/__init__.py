"""Whole jobs, assembled from the parts."""
