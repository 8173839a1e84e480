"""Captures users' OpenTelemetry spans, builds evalbook's own, and reads usage from them."""
