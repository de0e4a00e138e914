"""HOCON files and overrides become validated, frozen settings."""
