"""`tracediff run`: starts a job with recording switched on, and watches it."""
