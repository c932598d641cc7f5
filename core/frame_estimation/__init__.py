"""Estimation of the unit and the direction of gravity of a scan that does not state them."""
