"""What is stored: run folders, their records and checkpoint journals."""
