"""What a pipeline is, and the planner that says what runs next. Nothing here does I/O."""
