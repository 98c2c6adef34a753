"""What only asyncio has: cancellation, and event loops that block, end or multiply."""
