"""Everything that differs between binary, multiclass, regression, ranking and value-only models."""
