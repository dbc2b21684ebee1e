"""Streams the records of JSON, CSV, TSV and Parquet files, with one module for each format."""
