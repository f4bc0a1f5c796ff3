"""Building a site from drives."""
