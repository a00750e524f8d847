"""What every executor takes, and what it promises."""
