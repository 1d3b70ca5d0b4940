"""Objects and checksummed records under one URL."""
