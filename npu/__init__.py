"""All that runs on a device. It knows nothing of actors."""
