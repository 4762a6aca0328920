"""One self-contained HTML page about a run. The templates also serve the views in a notebook."""
