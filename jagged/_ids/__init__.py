"""From raw ids to rows."""
