"""What can be known about a study before any long work: `histoaudit check`."""
