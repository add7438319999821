"""Image files in folders and zips: listing, decoding, caching and augmenting them."""
