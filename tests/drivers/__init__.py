"""One set of behaviours, run on every driver, under threads and under asyncio."""
