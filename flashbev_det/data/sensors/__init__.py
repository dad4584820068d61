"""Each sensor's files are read, checked and prepared for a model here."""
