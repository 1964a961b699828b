"""Where rows come from. Each module here is one format."""
