"""The built-in transforms that clean a web crawl: extraction, choosing documents, and personal data."""
