"""An exporter writes boxes for a dataset's samples, as files that people can correct and `import` reads."""
