"""Pictures of images and their maps."""
