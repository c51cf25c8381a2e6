"""The library: models, sessions and replies. `nopal` exports the public names."""
