"""What "best" means. Each criterion certifies one member's values, and says when to stop."""
