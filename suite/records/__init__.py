"""What the cases in record_cases.py are made of."""
