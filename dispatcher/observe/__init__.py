"""Status, advice, metrics and the dashboard."""
