"""From Python types to JSON schemas, and from those to schemas whose every answer validates."""
