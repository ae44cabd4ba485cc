"""The commands that search documents: `index`, `search` and `mine`."""
