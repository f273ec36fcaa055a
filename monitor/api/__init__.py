"""The HTTP server, its routes, and the client that the commands use."""
