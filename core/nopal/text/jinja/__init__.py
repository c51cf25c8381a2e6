"""A sandbox for chat templates, with bounded time and memory."""
