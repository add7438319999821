"""The run directory: its store, its checkpoints, and who holds it. docs/format.md describes it."""
