"""Parsers of label files, shared by the data set layouts and the annotation tools."""
