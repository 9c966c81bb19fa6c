"""Apply a manifest's patches, without changing its sources."""
