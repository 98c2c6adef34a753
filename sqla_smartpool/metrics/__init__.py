"""Export a pool's statistics: ``metrics.prometheus`` or ``metrics.otel``, one call per engine."""
