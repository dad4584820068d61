"""Datasets in nuScenes' format are imported, generated, indexed and served to a model here."""
