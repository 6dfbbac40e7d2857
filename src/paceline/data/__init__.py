"""Files, records, parsers and features."""
