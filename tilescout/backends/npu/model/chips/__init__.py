"""Several chips: their links, the tasks that they share, and the time that those take."""
