"""The ways to run the engine: as a daemon, as a replay of files, or as a cluster."""
