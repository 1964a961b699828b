"""Large clusters, on one machine."""
