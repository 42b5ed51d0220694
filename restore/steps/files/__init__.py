"""The files that a plain process has open, mapped or bound, and how a replica gets them."""
