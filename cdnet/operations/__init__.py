"""What the commands do outside the graph, such as exporting features and freeing space."""
