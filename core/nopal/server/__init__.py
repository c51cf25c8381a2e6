"""An OpenAI-compatible HTTP server. It uses only the library's public names."""
