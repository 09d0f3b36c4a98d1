"""What the user asked for, and what a fit decided."""
