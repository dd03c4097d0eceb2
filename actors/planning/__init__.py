"""What is decided before the tree starts: devices, the memory plan and the download."""
