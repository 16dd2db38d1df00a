"""What the config and the headers of a checkpoint tell about its model. Nothing here imports torch."""
