"""Data types, symbolic sizes, targets, options and errors: what every stage shares."""
