"""The daemon's HTTP interface: the server, its routes, access control, and the client that the commands use."""
