"""Any source of halos and galaxies, read into a Catalog in physical units."""
