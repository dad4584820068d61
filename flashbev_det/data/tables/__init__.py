"""A dataset's tables are written, indexed and split here."""
