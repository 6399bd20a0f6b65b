"""GBNF and JSON Schema, as the grammars that llguidance follows."""
