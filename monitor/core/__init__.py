"""Arrays, time and errors, which every other package uses."""
