"""What the vision families share: layouts, processor options and resizing."""
