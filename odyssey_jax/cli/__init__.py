"""The `odyssey` command."""
