"""Reads Subfind group catalogues (IllustrisTNG, Illustris, CAMELS) as a Catalog."""
