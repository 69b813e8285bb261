"""What a `Transform` class needs to read and change its batch of records."""

from prep.arrays import with_columns
from prep.records import Column, drop

__all__ = ["Column", "drop", "with_columns"]
