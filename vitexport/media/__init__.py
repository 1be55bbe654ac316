"""Pictures, video, preprocessing and data folders."""
