"""A seeded mock of the paper's two boxes, which needs no download (docs/mock.md)."""
