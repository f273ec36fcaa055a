"""Several daemons as one: each forwards its input to the shards and joins some of them, and one evaluates."""
