"""The hpcfarm command."""
