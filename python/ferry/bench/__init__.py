"""`ferry bench`, `ferry sweep` and what the scripts in benchmarks/ share. docs/performance.md describes the method.

A `Runner` starts the ranks. On each, a module of `libraries` turns a `Workload` into `Case`s, a `Driver` times and
checks them, and `measure` or `sweep.measure` makes a record of each for the report.
"""
