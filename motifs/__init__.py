"""The reusable pieces that ops are composed from."""
