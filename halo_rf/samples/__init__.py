"""From a Catalog to a Sample: group selection, cuts and features."""
