"""Each API, as a table of routes that translate to and from the server's own requests."""
