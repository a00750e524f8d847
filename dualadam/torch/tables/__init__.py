"""Tables whose rows may be out of date without anyone seeing it, and lookups in them."""
