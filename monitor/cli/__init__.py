"""The command `model-monitor`. `app.py` lists its subcommands, and each other module implements a few related ones."""
