"""`ferry bench`. docs/performance.md describes the method."""
