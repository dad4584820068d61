"""`flashbev analyze` finds out where a detector loses its AP, and writes a report."""
