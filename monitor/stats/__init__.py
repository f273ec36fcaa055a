"""Statistics as pure numpy functions: intervals, confusion matrices, AUC, distances and sequential tests."""
