"""From a checkpoint's files to a frozen base on its device, and back to files."""
