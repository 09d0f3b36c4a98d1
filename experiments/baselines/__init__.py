"""What the papers compare with. The core never imports this package."""
