"""Reads users' data files: lines, tables, conversations, FASTA and word vectors."""
