"""Effects of what was not randomised. Each is a one-off estimate, and not valid under repeated looks."""
