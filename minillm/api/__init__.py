"""What the public classes of `model.py` are made of: answers, typed output, functions as tools, and asyncio."""
