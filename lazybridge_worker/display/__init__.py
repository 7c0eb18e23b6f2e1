"""Drawing for terminals and notebooks. It is given what to show, and reads nothing itself."""
