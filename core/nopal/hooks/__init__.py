"""The plugin system: hook specs, the default decoder, discovery and graph building."""
