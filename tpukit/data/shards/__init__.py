"""Data larger than memory: files in shards, and Bigtable queries."""
