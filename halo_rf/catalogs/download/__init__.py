"""Downloads the required Subfind fields from the IllustrisTNG web API."""
