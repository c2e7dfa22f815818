"""Call a user's model and interpret its output."""
