"""Settings, the config file and provider profiles."""
