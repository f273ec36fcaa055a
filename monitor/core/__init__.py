"""The basics that every other package uses: array helpers, time, a cache, and the error that users see."""
