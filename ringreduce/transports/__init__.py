"""Moving and reducing bytes, once the ranks have agreed on what to do."""
