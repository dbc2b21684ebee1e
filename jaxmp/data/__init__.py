"""Reads text and records, tokenizes them into a corpus, and draws batches from that."""
