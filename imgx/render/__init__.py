"""Planning, launching and running the workers that turn rows into images."""
