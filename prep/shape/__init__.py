"""Work on the whole corpus, for the plan step: shuffling, de-duplicating, mixing and packing.

Each of these reads parts and stores new parts in scratch, so the later steps need not know that it ran.
Only the shuffle must move payloads: the others' parts point to them where they are.
The data alone decides how the work is cut into tasks, and each task's size is bounded.
"""
