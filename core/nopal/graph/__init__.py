"""The graph that plugins build, and its numpy interpreter."""
