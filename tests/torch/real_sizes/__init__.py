"""`lazify` as users have it: default settings, and a table that is large enough to be lazy."""
